"""Input processing: a request is checked, rendered and tokenized before the loop sees it."""
