"""`tonnage run-batch`."""
