"""Attention that keeps the samples of a row apart."""
