"""Where the ranks run: in this process, in child processes, or on a Ray cluster."""
