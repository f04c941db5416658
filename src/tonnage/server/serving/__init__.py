"""What routes share: the server's state, a request's context, and the chat service."""
