"""Chat templates: from a client's messages to a prompt."""
