"""The specs of what a layer is made of: mixers and MLPs, with the buffers and caches that they declare."""
