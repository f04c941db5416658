"""Streaming parsers for a reply's reasoning and tool calls."""
