"""`tonnage chat`."""
