"""Train with TRL's SFTTrainer, which by itself refuses to pack images.

torchrun --nproc-per-node 2 examples/train_sft.py DATA --model MODEL
"""

from training_setup import budgets, load_model_and_data, parse_flags, training_arguments
from trl import SFTConfig

import vlmpack

flags = parse_flags(__doc__)
args = SFTConfig(**training_arguments(flags))
model, train, val = load_model_and_data(flags)

with vlmpack.Recorder(flags.out / "logs") as recorder:
    trainer = vlmpack.SFTTrainer(
        model,
        args,
        train_dataset=train,
        eval_dataset=val,
        recorder=recorder,
        **budgets(flags),
    )
    trainer.train(resume_from_checkpoint=flags.resume)
