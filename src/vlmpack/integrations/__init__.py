"""Losses and evaluation for a loop of your own, and adapters for training frameworks."""
