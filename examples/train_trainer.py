"""Train with transformers' Trainer.

torchrun --nproc-per-node 2 examples/train_trainer.py DATA --model MODEL

For TRL, take vlmpack.SFTTrainer and trl.SFTConfig in place of Trainer and TrainingArguments.
"""

from training_setup import budgets, load_model_and_data, parse_flags, training_arguments
from transformers import TrainingArguments

import vlmpack

flags = parse_flags(__doc__)
args = TrainingArguments(**training_arguments(flags))
model, train, val = load_model_and_data(flags)

with vlmpack.Recorder(flags.out / "logs") as recorder:
    trainer = vlmpack.Trainer(
        model, args, train_dataset=train, eval_dataset=val, recorder=recorder, **budgets(flags)
    )
    trainer.train(resume_from_checkpoint=flags.resume)
