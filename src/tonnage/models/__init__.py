"""One file per family: config.json and checkpoint names in, a ModelSpec out."""
