"""One file for each model family, and the table that lists them."""
