"""Structured output: schemas and tool calls, written as llguidance grammars."""
