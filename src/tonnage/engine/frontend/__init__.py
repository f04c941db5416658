"""The front end of the engine: admission, the state of each request, and its outputs as text."""
