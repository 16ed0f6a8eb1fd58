"""Fine-tune a vision-language model on one device.

python examples/finetune.py train.parquet --steps 5
"""

import argparse
from itertools import islice

import torch
from transformers import AutoModelForImageTextToText

import vlmpack

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
parser.add_argument("--max-tokens", type=int, help="by default, enough for the longest sample")
parser.add_argument("--max-images", type=int, default=4)
parser.add_argument("--steps", type=int, default=5, help="0 for a whole epoch")
parser.add_argument("--learning-rate", type=float, default=2e-5)
parser.add_argument(
    "--tiled",
    action="store_true",
    help="let SmolVLM cut each image into up to 17 tiles: raise --max-images, and use a GPU",
)
parser.add_argument("--share-prefix", action=argparse.BooleanOptionalAction, help="on by default")
parser.add_argument("--out", help="a folder to save the model and its processor in")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32).to(device)
optimizer = torch.optim.AdamW(model.train().parameters(), lr=args.learning_rate)

can_tile = model.config.model_type in ("idefics3", "smolvlm")
data = vlmpack.load(
    args.data, args.model, processor_kwargs={"do_image_splitting": args.tiled} if can_tile else None
)
loader = vlmpack.Loader(
    data, args.max_tokens, model=model, max_images=args.max_images, share_prefix=args.share_prefix
)
print(data, loader, sep="\n")

for batch in islice(loader, args.steps or None):
    loss = vlmpack.scale_loss(model(**batch), batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {batch.step}: loss {loss.item():.3f} on samples {batch.sample_ids}", flush=True)

print(loader.stats())
if args.out:
    model.save_pretrained(args.out)
    data.processor.save_pretrained(args.out)
