"""transformers' Trainer and TRL's SFTTrainer, on packed rows."""
