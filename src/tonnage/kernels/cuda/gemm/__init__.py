"""GEMMs and embedding lookups on a GPU, for floats and every quantized format."""
