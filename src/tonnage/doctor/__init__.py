"""From another engine's log to its facts, from those to the cause, and from that to the fixes."""
