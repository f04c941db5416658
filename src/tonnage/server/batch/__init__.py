"""A file of requests in OpenAI's batch format, run through the server's routes without a socket."""
