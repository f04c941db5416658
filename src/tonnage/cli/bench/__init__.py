"""`tonnage bench serve`."""
