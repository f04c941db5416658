"""A span is one sequence's rows in a step. The planner imports this too, so it imports nothing."""

Span = tuple[int, int, int]  # its first row, its rows, and the position of its first row
LONG_SPAN_ROWS = 128  # from here on, a back end may give a span launches of its own
