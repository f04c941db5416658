"""The families that `plan` sizes from their architecture, and that Tonnage does not run yet."""
