"""The decoder: a ModelSpec, written as calls on the kernel interface."""
