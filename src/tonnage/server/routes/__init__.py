"""The route handlers, and the shapes of their replies."""
