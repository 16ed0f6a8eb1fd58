"""Reinforcement learning: generate from shared prompts, and score the rollouts as trees."""
