"""Decoded images to the tensors that a vision encoder takes."""
