"""The managers of a sequence's caches, one for each kind, and the coordinator through which the scheduler uses them."""
