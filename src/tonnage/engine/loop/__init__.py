"""The engine loop (schedule, run, commit), and the state of the requests that are in it."""
