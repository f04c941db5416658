"""The engine: vLLM's Python API, the front end that admits and tracks requests, and the loop that runs them."""
