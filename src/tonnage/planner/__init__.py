"""(ModelSpec, Hardware, options) -> Plan: every buffer, before a weight is read."""
