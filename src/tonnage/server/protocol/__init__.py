"""The request bodies, as pydantic models."""
