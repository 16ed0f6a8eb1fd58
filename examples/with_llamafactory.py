"""Train with vlmpack.Trainer from a LLaMA-Factory YAML file: its model, LoRA and data sets.

torchrun --nproc-per-node 2 examples/with_llamafactory.py examples/llamafactory.yaml

Rows are cutoff_len tokens long. The prompts and image sizes are those of the model's processor.
"""

import sys
from dataclasses import fields
from pathlib import Path

import yaml
from llamafactory.hparams import get_train_args
from llamafactory.hparams.model_args import ProcessorArguments
from llamafactory.model import load_model, load_tokenizer

import vlmpack

USED = {"dataset", "dataset_dir", "media_dir", "cutoff_len", "val_size", "stage", "finetuning_type"}
FOR_THE_MODEL = ("lora_", "freeze_", "use_rslora", "use_dora", "additional_target")

settings = yaml.safe_load(Path(sys.argv[1]).read_text())
model_args, data_args, args, tuning_args, _ = get_train_args(settings)
# LLaMA-Factory's data pipeline and trainer do not run, so their settings would be lost.
theirs = {f.name for kind in (data_args, tuning_args, ProcessorArguments) for f in fields(kind)}
unused = [name for name in settings.keys() & theirs - USED if not name.startswith(FOR_THE_MODEL)]
if unused or tuning_args.stage != "sft":
    sys.exit(f"This script cannot honour {', '.join(sorted(unused)) or 'any stage but sft'}.")

loaded = load_tokenizer(model_args)
model = load_model(loaded["tokenizer"], model_args, tuning_args, is_trainable=True)

data = vlmpack.load(
    Path(data_args.dataset_dir, "dataset_info.json"),
    loaded["processor"] or loaded["tokenizer"],
    subset=",".join(data_args.dataset),
    image_root=data_args.media_dir,
    allow_outside_root=True,
)
train, val = data, None
if data_args.val_size > 1:
    train, val = data.split(eval_size=int(data_args.val_size), seed=args.seed)
elif data_args.val_size:
    train, val = data.split(data_args.val_size, seed=args.seed)

with vlmpack.Recorder(Path(args.output_dir, "logs")) as recorder:
    trainer = vlmpack.Trainer(
        model,
        args,
        train_dataset=train,
        eval_dataset=val,
        max_tokens=data_args.cutoff_len,
        recorder=recorder,
    )
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_model()
trainer.save_state()
