"""Log parsing: from another engine's log to what each of its starts did."""
