"""The C library's heap."""

import ctypes


def return_free_memory() -> None:
    """glibc keeps what a thread frees for that thread, where it would stay resident after its lease has ended."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
