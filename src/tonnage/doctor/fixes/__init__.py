"""The fixes for each kind of failure, in each engine's own flags."""
