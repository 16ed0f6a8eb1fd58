"""A conversation to token ids and labels, by the model's own chat template."""
