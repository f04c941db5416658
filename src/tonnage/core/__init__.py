"""Options, sizes, errors and the values that pass between the layers above."""
