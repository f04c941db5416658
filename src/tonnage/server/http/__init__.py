"""HTTP itself: connections, middleware, errors, uploads and streaming."""
