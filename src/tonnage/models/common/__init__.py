"""What the families share: the config reader, the spec builder, RoPE scaling and vision towers."""
