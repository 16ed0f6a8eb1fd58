"""Train a LoRA with vlmpack.Trainer, on a model as ms-swift loads and patches it.

torchrun --nproc-per-node 2 examples/with_swift.py DATA --model MODEL
"""

import torch
from swift import get_model_processor
from swift.tuners import LoraConfig, Swift
from training_setup import budgets, parse_flags, training_arguments
from transformers import TrainingArguments

import vlmpack

flags = parse_flags(__doc__)
args = TrainingArguments(**training_arguments(flags))
model, processor = get_model_processor(flags.model, torch_dtype=torch.float32)
model = Swift.prepare_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
data = vlmpack.load(flags.data, processor, image_root=flags.image_root)
train, val = data.split(flags.eval_fraction)

with vlmpack.Recorder(flags.out / "logs") as recorder:
    trainer = vlmpack.Trainer(
        model, args, train_dataset=train, eval_dataset=val, recorder=recorder, **budgets(flags)
    )
    trainer.train(resume_from_checkpoint=flags.resume)
trainer.save_model(flags.out)
trainer.save_state()
