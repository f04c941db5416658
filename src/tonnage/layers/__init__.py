"""The model's forward pass: a ModelSpec, recorded as calls on the kernel interface."""
