"""The flags and the loading that the training examples share."""

import argparse
import atexit
import os
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import vlmpack


def parse_flags(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", help="anything that vlmpack.load reads")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--image-root", help="the folder that image paths start from")
    parser.add_argument("--max-tokens", type=int, default=4096)
    parser.add_argument("--max-images", type=int)
    parser.add_argument("--share-prefix", action=argparse.BooleanOptionalAction)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--grad-accum", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--eval-fraction", type=float, default=0.1)
    parser.add_argument("--save-steps", type=int, default=500)
    parser.add_argument("--logging-steps", type=int, default=10)
    parser.add_argument("--out", type=Path, default=Path("run"), help="for checkpoints and logs")
    parser.add_argument("--resume", help="a checkpoint-N folder of an earlier run")
    return parser.parse_args()


def load_model_and_data(flags):
    """The model, and the data's train and eval sides."""
    processor = transformers.AutoProcessor.from_pretrained(flags.model)
    data = vlmpack.load(flags.data, processor, image_root=flags.image_root)
    auto_model = transformers.AutoModelForCausalLM
    if hasattr(processor, "image_processor"):
        auto_model = transformers.AutoModelForImageTextToText
    model = auto_model.from_pretrained(flags.model, dtype=torch.float32).train()
    return model, *data.split(flags.eval_fraction)


def budgets(flags):
    return {name: vars(flags)[name] for name in ("max_tokens", "max_images", "share_prefix")}


def training_arguments(flags):
    return {
        "output_dir": str(flags.out),
        "per_device_train_batch_size": flags.batch_size,
        "per_device_eval_batch_size": flags.batch_size,
        "gradient_accumulation_steps": flags.grad_accum,
        "num_train_epochs": flags.epochs,
        "learning_rate": flags.learning_rate,
        "eval_strategy": "epoch",
        "save_steps": flags.save_steps,
        "logging_steps": flags.logging_steps,
        "use_cpu": not torch.cuda.is_available(),
        "bf16": torch.cuda.is_available(),
    }


def join_job():
    """Join torchrun's process group, and return this rank's device."""
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("Start this example with torchrun, as its --help shows.")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)
    return device
