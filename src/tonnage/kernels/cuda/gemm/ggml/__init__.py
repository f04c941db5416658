"""llama.cpp's types on a GPU: the layout in which their blocks are packed, and the device functions that read it."""
