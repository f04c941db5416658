"""`tonnage doctor`: parses another engine's log, finds why it ran out of memory, and lists the fixes."""
