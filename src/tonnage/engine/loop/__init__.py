"""The engine loop (schedule, run, commit). The front end drives it with the messages of `messages.py`."""
