"""From files to a LoRA adapter and its answers, with a held-out metric before and after.

python examples/lora_to_answers.py train.parquet --out adapter
"""

import argparse
import re
from collections import Counter
from statistics import mean

import peft
import torch
import transformers

import vlmpack

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
parser.add_argument("--out", default="adapter")
parser.add_argument("--max-tokens", type=int, default=512)
parser.add_argument("--samples-per-step", type=int, default=16)
parser.add_argument("--eval-size", type=int, default=30)
parser.add_argument("--epochs", type=float, default=3)
parser.add_argument("--learning-rate", type=float, default=5e-4)
parser.add_argument("--max-new-tokens", type=int, default=48)
args = parser.parse_args()


def word_overlap(answers):
    """The F1 score of each answer's words against its reference's. Put your own metric here."""
    scores = []
    for answer in answers:
        own, right = (
            Counter(re.findall(r"\w+", t.lower())) for t in (answer.text, answer.reference)
        )
        scores.append(2 * (own & right).total() / max(own.total() + right.total(), 1))
    return {"word_f1": mean(scores)}


def base_model():
    return transformers.AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32)


transformers.set_seed(0)
model = base_model()
one_tile = (
    {"do_image_splitting": False} if model.config.model_type in ("idefics3", "smolvlm") else None
)
data = vlmpack.load(args.data, args.model, processor_kwargs=one_tile)
train, val = data.split(eval_size=args.eval_size)

layers = r".*(text|language)_model\..*\.(q|k|v|o|gate|up|down)_proj"
trainer = vlmpack.Trainer(
    peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules=layers)),
    transformers.TrainingArguments(
        args.out,
        num_train_epochs=args.epochs,
        learning_rate=args.learning_rate,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        save_strategy="no",
        logging_steps=5,
        report_to="none",
    ),
    train_dataset=train,
    eval_dataset=val,
    max_tokens=args.max_tokens,
    samples_per_step=args.samples_per_step,
    generation_metric=word_overlap,
    generation_kwargs={"max_new_tokens": args.max_new_tokens},
)
print(trainer.train_loader)
before = trainer.evaluate()
trainer.train()
after = trainer.evaluate()
trainer.save_model()  # the adapter, and the processor with the settings that were trained with
for name in ("eval_loss", "eval_word_f1"):
    print(f"{name}: {before[name]:.3f} before, {after[name]:.3f} after")

# Later, and elsewhere: the saved folder is all that is needed for the same prompts.
model = peft.PeftModel.from_pretrained(base_model(), args.out).to(trainer.args.device)
questions = vlmpack.load(args.data, args.out).select(val.ids[:: max(len(val) // 3, 1)])
for answer in vlmpack.generate(model, questions, max_new_tokens=args.max_new_tokens):
    print(f"sample {answer.id}: {answer.text!r}\n  reference: {answer.reference!r}")
