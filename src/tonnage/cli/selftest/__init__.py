"""`tonnage selftest`: the checks and measurements that need no model. `make bench-gpu` runs them too."""
