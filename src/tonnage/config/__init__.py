"""Flags: one table gives the command line, the YAML keys and the Python keywords."""
