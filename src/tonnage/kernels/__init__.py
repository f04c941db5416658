"""The kernels: one small interface, and its CPU, CUDA and reference back ends."""
