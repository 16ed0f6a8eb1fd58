"""The operations that the language model's layers save, in forward and backward passes.

Qwen3.5's recurrent layers hand their state to each branch of a shared prefix. Gemma 4's
key-sharing layers run only where a label is predicted. The models have random weights, and every
baseline has an output layer that scores only the labels.
"""

import argparse
from unittest import mock

import architectures
import operations
import torch
from gains import record
from workload import chats

import vlmpack

_PLAIN = {"num_workers": 0, "vision_cache": False}
_CUT = "key-sharing layers at the labels"


def count(model, loader):
    """An epoch's tokens, its operations, and those outside the vision tower."""
    batches = list(loader)
    model(**batches[0])  # with any trial of the layers
    with operations.counter() as counter:
        for batch in batches:
            model(**batch).loss.backward()
    by_module = {name: sum(own.values()) for name, own in counter.get_flop_counts().items()}
    own = (n for name, n in by_module.items() if name.endswith((".language_model", ".lm_head")))
    return sum(batch["input_ids"].numel() for batch in batches), by_module["Global"], sum(own)


def recurrent(flags, tokenizer):
    processor, model = architectures.qwen3_shaped("Qwen3.5-2B", tokenizer, flags.shrink, "cpu")
    _, data = vlmpack.load(flags.data, processor).split(eval_size=flags.samples)  # whole images'
    model.model.visual.requires_grad_(False)
    apart, shared = (
        count(model, vlmpack.Loader(data, model=model, share_prefix=each, **_PLAIN))
        for each in (False, True)
    )
    tokens, text = apart[0] / shared[0], apart[2] / shared[2]
    print(
        f"Qwen3.5-2B's shape, {len(data)} samples: shared prefixes give {tokens:.2f}x fewer tokens"
    )
    print(f"  language model: {text:.2f}x fewer operations, {text / tokens:.0%} as much")
    ways = vlmpack.forecast(vlmpack.Loader(data, 8192, **_PLAIN), model).then
    before, after = (each.total - each.tower for each in ways[:2])
    print(f"  forecast: {before / after:.2f}x")


def key_sharing(flags, tokenizer):
    processor, model = architectures.gemma4_shaped(tokenizer, flags.shrink)
    distinct = list({tuple(chat[1]): chat for chat in chats(flags.data, 1)}.values())
    data = vlmpack.load(list(map(record, distinct[: flags.samples])), processor)
    for part in (model.model.vision_tower, model.model.embed_vision):
        part.requires_grad_(False)
    loader = vlmpack.Loader(data, model=model, **_PLAIN)
    cut = count(model, loader)
    with mock.patch("vlmpack.models.attention.key_sharing._returns_only_kept", return_value=False):
        whole = count(model, loader)
    labels = data.index.label_tokens[data.ids.array].sum() / cut[0]
    print(f"Gemma 4 E2B's shape, {len(data)} images, with labels on {labels:.0%} of the tokens")
    print(f"  language model: {whole[2] / cut[2]:.2f}x fewer operations")
    gain = vlmpack.forecast(loader, model).gains[_CUT]
    print(f"  with a frozen tower's forward pass: {whole[1] / cut[1]:.2f}x, forecast {gain:.2f}x")
    with torch.device("meta"):
        config = architectures.gemma4_shaped(tokenizer, 1)[1].config
    for name, how in {"all weights": {}, "a frozen tower": {"freeze_vision_tower": True}}.items():
        gain = vlmpack.forecast(loader, config, **how).gains[_CUT]
        print(f"  the whole model at full size, with {name}, by the forecast: {gain:.2f}x")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("data", help="several short answers about each image")
    parser.add_argument("--samples", type=int, default=5)
    parser.add_argument("--shrink", type=int, default=8, help="how many times narrower")
    flags = parser.parse_args()
    for saving in (recurrent, key_sharing):
        saving(flags, architectures.tokenizer_of([flags.data], 2000))


if __name__ == "__main__":
    main()
