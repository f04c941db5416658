"""Weight loading: from a checkpoint's tensors to the back end's packed buffers."""
