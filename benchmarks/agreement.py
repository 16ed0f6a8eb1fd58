"""Compare vlmpack's ids, tiles and fast pixels with the processor's, on any data file.

python benchmarks/agreement.py DATA PROCESSOR [--every N] [--processor-kwargs JSON]
"""

import argparse
import json

import numpy as np
import torch
from PIL import Image

import vlmpack
from vlmpack.data.reading import read_item


def processed(processor, sample, pixels):
    images = map(Image.fromarray, pixels)

    def part(each):
        if isinstance(each, str):
            return {"type": "text", "text": each}
        return {"type": "image", "image": next(images)}

    messages = [{"role": t.role, "content": [part(p) for p in t.parts]} for t in sample.turns]
    return processor.apply_chat_template(
        messages, tokenize=True, return_dict=True, return_tensors="pt"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("processor")
    parser.add_argument("--every", type=int, default=1, help="compare every Nth sample")
    parser.add_argument("--processor-kwargs", type=json.loads)
    args = parser.parse_args()
    data = vlmpack.load(args.data, processor=args.processor, processor_kwargs=args.processor_kwargs)
    family, ids = data.family, data.ids[:: args.every]
    same, errors = 0, []
    for sample_id in ids:
        item = read_item(data.index, sample_id)
        expected = processed(family.processor, data.conversation(sample_id), item.images)
        found = data.sample(sample_id)
        same += torch.equal(found["input_ids"], expected["input_ids"])
        if item.images:
            apart = found["pixel_values"].flatten() - expected["pixel_values"].flatten()
            errors.append(apart.abs().mean().item() * family.normalization.std.max())
    print(f"ids equal on {same} of {len(ids)} samples")
    print(f"grey levels apart: mean {np.mean(errors):.2f}, worst sample {max(errors):.2f}")


if __name__ == "__main__":
    main()
