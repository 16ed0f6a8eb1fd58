"""Figures about a plan, and budgets that would improve it."""
