"""The models that `plan` sizes and Tonnage does not run: families from their architecture, and others by estimate."""
