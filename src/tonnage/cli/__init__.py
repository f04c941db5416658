"""The `tonnage` command: its argument parsers, and one module for each subcommand."""
