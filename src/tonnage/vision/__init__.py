"""Images: from a URL to a checked file, and from that to rows for the decoder. Some modules import torch."""
