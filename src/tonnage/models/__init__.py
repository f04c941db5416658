"""Model descriptions: reads config.json and the checkpoint's names into a `ModelSpec`. Nothing here runs a model."""
