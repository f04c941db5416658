"""Start-up: from flags to a model that is planned, checked and ready to load."""
