"""The CPU back end: the kernels of csrc/, built once for each instruction set."""
