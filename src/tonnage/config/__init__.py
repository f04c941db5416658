"""Configuration: the flag tables, which give the command line, the YAML keys and the Python keywords."""
