"""Bin packing: which samples share a row."""
