"""Tokenizers in Hugging Face's formats, and incremental detokenization."""
