"""The GPU self-test: a model's kernels are checked against fp32 on the card that will run them, before weights load.

`startup` is the entry. `checks` and what it imports run in a child process; the other modules import no torch.
"""
