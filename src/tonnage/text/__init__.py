"""Text processing: tokenizers, chat templates, reply parsers and grammars."""
