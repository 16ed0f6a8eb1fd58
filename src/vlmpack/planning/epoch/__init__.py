"""Which samples an epoch holds, and which step and rank gets each row."""
