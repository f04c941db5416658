"""The memory planner: a pure function from a `ModelSpec`, hardware and options to a `Plan` of every buffer."""
