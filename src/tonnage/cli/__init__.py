"""The tonnage command."""
