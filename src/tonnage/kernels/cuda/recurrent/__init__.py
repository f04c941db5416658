"""The recurrent mixers on a GPU: the gated delta net, linear attention and Mamba-2's scan."""
