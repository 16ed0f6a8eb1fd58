"""PyTorch Lightning: a loader follows the trainer that iterates it."""
