"""Train on GPUs with the model sharded by Trainer. SHARDING is zero2, zero3 or fsdp.

SHARDING=zero3 torchrun --nproc-per-node 2 examples/train_sharded.py DATA --model MODEL
"""

import os

from training_setup import budgets, load_model_and_data, parse_flags, training_arguments
from transformers import TrainingArguments

import vlmpack


def sharding(name):
    if name == "fsdp":
        return {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "FULL_STATE_DICT"}}
    stage = {"zero2": 2, "zero3": 3}[name]
    config = {
        "zero_optimization": {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True},
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
    }
    return {"deepspeed": config}


if __name__ == "__main__":
    flags = parse_flags(__doc__)
    # Made before the model, so that ZeRO-3 shards it as it loads.
    args = TrainingArguments(**training_arguments(flags), **sharding(os.getenv("SHARDING", "fsdp")))
    if args.use_cpu:
        raise SystemExit("This example needs GPUs: accelerate does not shard on CPUs.")
    model, train, val = load_model_and_data(flags)
    trainer = vlmpack.Trainer(model, args, train_dataset=train, eval_dataset=val, **budgets(flags))
    trainer.train(resume_from_checkpoint=flags.resume)
    trainer.save_model()
