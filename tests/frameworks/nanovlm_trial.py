"""nanoVLM's own model and dataset, from the checkout that NANOVLM names, at a tiny size."""

import io
import os
import sys
from functools import partial
from itertools import product
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from support import data as tiny
from support.processes import ROOT, torchrun
from support.tiny import CHATML_TOKENS, tokenizer_with

import vlmpack

CODE = Path(os.environ.get("NANOVLM", "")).resolve()
if not (CODE / "models/vision_language_model.py").exists():
    sys.exit("Set NANOVLM to the absolute path of a checkout of huggingface/nanoVLM.")
sys.path[:0] = [str(CODE), str(ROOT / "examples")]

from data.datasets import VQADataset  # noqa: E402
from data.processors import TOKENIZERS_CACHE, get_image_processor  # noqa: E402
from models.config import VLMConfig  # noqa: E402
from models.vision_language_model import VisionLanguageModel  # noqa: E402
from nanovlm_packing import forward, keep_samples_apart  # noqa: E402

MAX_TOKENS = 512
# At 187 x 187, rounding gives nanoVLM a further line of tiles.
SIZES = [(9, 8), (32, 32), (33, 20), (20, 70), (49, 49), (187, 187), (300, 11), (97, 200)]


def new_model(**changes):
    tokenizer = tokenizer_with(*CHATML_TOKENS, eos_token=CHATML_TOKENS[0])
    tokenizer.save_pretrained("tokenizer")
    TOKENIZERS_CACHE.clear()
    vision = {"hidden_dim": 16, "inter_dim": 32, "patch_size": 8, "img_size": 32, "n_heads": 2}
    text = {"hidden_dim": 32, "inter_dim": 48, "n_heads": 4, "n_kv_heads": 2, "n_blocks": 2}
    config = VLMConfig(
        **{f"vit_{name}": value for name, value in vision.items()},
        **{f"lm_{name}": value for name, value in text.items()},
        vit_n_blocks=1,
        lm_vocab_size=len(tokenizer) + VLMConfig.extra_token_amount,
        lm_tokenizer=str(Path("tokenizer").resolve()),
        mp_pixel_shuffle_factor=2,
        mp_image_token_length=4,
        max_img_size=96,
        **changes,
    )
    torch.manual_seed(0)
    model = VisionLanguageModel(config, load_backbone=False)
    for weight in model.decoder.parameters():  # so that attention is far from uniform
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.2)
    return model


def make_records():
    records = tiny.records(24, images=(0, 1, 1, 2))
    for record, size in zip(records, SIZES, strict=False):
        record["images"].append({"bytes": tiny.image_bytes(1, size), "path": None})
        record["texts"].append({"user": "And now?", "assistant": "It is green."})
    return records


def own_samples(model, records):
    """What nanoVLM's dataset makes of each record."""
    config, tokenizer = model.cfg, model.tokenizer
    rows = [
        record | {"images": [Image.open(io.BytesIO(each["bytes"])) for each in record["images"]]}
        for record in records
    ]
    # Its labels rely on this default of transformers 4.
    tokenizer.apply_chat_template = partial(tokenizer.apply_chat_template, return_dict=False)
    images = get_image_processor(
        config.max_img_size, config.vit_img_size, config.resize_to_max_side_len
    )
    dataset = VQADataset(rows, tokenizer, images, config.mp_image_token_length)
    samples = [dataset[at] for at in range(len(rows))]
    del tokenizer.apply_chat_template
    return samples


def load(model, records):
    return vlmpack.load(records, vlmpack.NanoVLMProcessor(model.tokenizer, model.cfg))


def check_format(records):
    without_thumbnail = dict(VLMConfig().vlm_extra_tokens)
    del without_thumbnail["global_image_token"]
    worst = {"exact": 0.0, "fast": 0.0}
    for enlarges, tokens in product(
        (True, False), (VLMConfig().vlm_extra_tokens, without_thumbnail)
    ):
        model = new_model(resize_to_max_side_len=enlarges, vlm_extra_tokens=tokens)
        data, own = load(model, records), own_samples(model, records)
        for pixels in worst:
            for batch in vlmpack.Loader(data, MAX_TOKENS, strategy="pad", pixels=pixels):
                ((at,),), ((length,),) = batch.sample_ids, batch.sample_lengths
                ids, labels = own[at]["input_ids"], own[at]["labels"].clone()
                assert torch.equal(batch["input_ids"][0, :length], ids)
                assert (labels != -100).any()
                labels[ids == model.tokenizer.eos_token_id] = -100  # the line break that follows
                assert torch.equal(batch["labels"][0, :length], labels)
                if own[at]["images"]:
                    error = 255 * (batch["pixel_values"] - torch.cat(own[at]["images"])).abs()
                    found = error.max() if pixels == "exact" else error.mean()
                    worst[pixels] = max(worst[pixels], float(found))
    assert worst["exact"] < 0.501 and worst["fast"] < 0.5, worst
    print(
        f"Ids and labels are nanoVLM's. Grey levels differ by at most {worst['exact']:.2f} with "
        f"exact pixels, and by a mean of at most {worst['fast']:.2f} with fast ones."
    )


def loss_alone(model, data, ids):
    """nanoVLM as it is, on one sample at a time."""
    samples = [data.sample(i) for i in ids]
    counts = [(each["labels"] != -100).sum() for each in samples]
    losses = [model(s["input_ids"], s.get("pixel_values"), None, s["labels"])[1] for s in samples]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


def check_model(records):
    plain, model = new_model(), new_model()
    keep_samples_apart(model)
    data = load(model, records)
    loader = vlmpack.Loader(data, MAX_TOKENS, batch_size=2)
    unaware = vlmpack.verify(
        plain, loader, forward=lambda m, batch: forward(m, batch | {"position_ids": None})
    )
    assert "leak" in unaware.faults, unaware
    for options in ({}, {"padding": "none"}, {"uint8": True}):
        packed = vlmpack.Loader(data, MAX_TOKENS, batch_size=2, **options)
        result = vlmpack.verify(model, packed, forward=forward)
        assert result, result
    few = load(model, [record | {"images": []} for record in records[:3]] + records[:1])
    spread = list(vlmpack.Loader(few, MAX_TOKENS, grad_accum=6, dummy_image=True))
    assert [[]] in [batch.sample_ids for batch in spread]  # a filler, whose mean loss is NaN
    for source, step in ((data, [next(loader.peek(loader.options))]), (few, spread)):
        for batch in step:
            vlmpack.scale_loss(forward(model, batch)[1], batch, 1).backward()
        loss_alone(plain, source, tiny.ids_in(step)).backward()
        for found, expected in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(found.grad, expected.grad, rtol=1e-4, atol=1e-5)
    ids = torch.ones(1, model.cfg.lm_max_position_embeddings + 1, dtype=torch.int64)
    with pytest.raises(ValueError, match="max_tokens"):
        forward(model, {"input_ids": ids, "position_ids": ids.cumsum(1) - 1})
    with pytest.raises(ValueError, match="share no prefix"):
        forward(model, {"input_ids": ids[:, :4], "position_ids": torch.tensor([[0, 1, 2, 2]])})
    prompt = data.sample(0)["input_ids"], data.sample(0)["pixel_values"]
    assert torch.equal(*(each.generate(*prompt, greedy=True) for each in (model, plain)))
    print(
        f"As it is, nanoVLM leaks by {unaware.measurements[0].leak:.2f}. With the example, logits "
        f"differ by {result.measurements[0].difference:.1e}, and gradients and generate agree."
    )


def check_example(records):
    model = new_model()
    model.save_pretrained("start")
    pq.write_table(pa.Table.from_pylist(records), "data.parquet")
    flags = [
        "--model",
        "start",
        "--out",
        "run",
        "--epochs",
        "2",
        "--eval-fraction",
        "0.25",
        "--learning-rate",
        "1e-2",
    ]
    script = ROOT / "examples/train_nanovlm.py"
    done = torchrun(2, script, "data.parquet", *flags, "--max-tokens", 512, PYTHONPATH=str(CODE))
    reported = float(done.stdout.rpartition("eval loss")[2].split()[0])
    data = load(model, "data.parquet")
    with torch.no_grad():
        before, after = (
            float(loss_alone(each, data, data.split(0.25)[1].ids))
            for each in (model, VisionLanguageModel.from_pretrained("run"))
        )
    assert after < before and abs(reported - after) < 1e-5, (before, after, reported)
    print(f"Two ranks took the eval loss from {before:.3f} to {after:.3f}, as measured unpacked.")


if __name__ == "__main__":
    for check in (check_format, check_model, check_example):
        check(make_records())
