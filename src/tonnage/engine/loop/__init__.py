"""The engine loop (schedule, run, commit). The front end reaches it only through the types of `messages.py`."""
