"""What the examples take for granted: a few files, a model, and the names of a training script."""

import json
import shutil
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from support import data, kits

import vlmpack

# transformers prefers a local folder to a hub name, so the tiny model is saved under these.
MODELS = ("HuggingFaceTB/SmolVLM-256M-Instruct", "Qwen/Qwen2.5-VL-3B-Instruct", "checkpoint")


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    model = data.model()
    for name in MODELS:
        data.processor().save_pretrained(folder / name)
        model.save_pretrained(folder / name)
    table = pa.Table.from_pylist(data.records(24, images=(0, 0, 1)))
    pq.write_table(table, folder / "train.parquet")
    for shards in (folder / "shards", folder / "bucket/shards"):
        shards.mkdir(parents=True)
        pq.write_table(table, shards / "0.parquet")
    lines = data.write_llava(folder, 12).read_text().splitlines()
    (folder / "llava.json").write_text(f"[{','.join(lines)}]")
    (folder / "images").mkdir()
    for image in folder.glob("*.jpg"):
        shutil.copy(image, folder / "images")
    (folder / "docs").mkdir()
    for name in ("sizes.csv", "lengths.csv"):
        (folder / name).write_text("tokens,images,count\n900,4,30\n300,1,50\n")
    (folder / "answers.csv").write_text("image,q,a\n0.jpg,Which colour?,red\n")
    log = [{"who": "buyer", "said": "Which colour?"}, {"who": "shop", "said": "red"}]
    quiz = {"image": "0.jpg", "question": "Which?", "choices": ["red", "blue"], "answer": "red"}
    (folder / "own.jsonl").write_text(json.dumps({"pic": "0.jpg", "log": log} | quiz))
    pair = {"image": "0.jpg", "prompt": "Which?", "chosen": "red", "rejected": "blue"}
    data.write_jsonl(folder / "pairs.jsonl", [pair])
    chat = {
        "prompt": [{"role": "user", "content": "Which colour?"}],
        "completion": [{"role": "assistant", "content": "red"}],
        "images": [{"bytes": (folder / "0.jpg").read_bytes(), "path": None}],
    }
    chats = datasets.Dataset.from_list([chat] * 4)
    chats.cast_column("images", datasets.List(datasets.Image())).to_parquet(
        folder / "chats.parquet"
    )
    return folder


@pytest.fixture
def workplace(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    yield Path.cwd()
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture
def script_names(workplace):
    """The names that a reference page's fragments may use without defining them."""
    from accelerate import Accelerator

    model, processor = data.model(), data.processor()
    loaded = vlmpack.load("train.parquet", processor)
    train, val = loaded.split(eval_size=4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    ids = torch.arange(1, 21)
    return {
        "vlmpack": vlmpack,
        "torch": torch,
        "F": torch.nn.functional,
        "Accelerator": Accelerator,
        "name": MODELS[0],
        "path": "own.jsonl",
        "source": "train.parquet",
        "processor": processor,
        "tokenizer": kits.processor("text"),
        "model": model,
        "device": "cpu",
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.ConstantLR(optimizer),
        "args": transformers.TrainingArguments("out", max_steps=1, per_device_train_batch_size=1),
        "epochs": 1,
        "data": loaded,
        "train": train,
        "val": val,
        "loader": vlmpack.Loader(train, 512),
        "eval_loader": vlmpack.Loader(val, 512),
        # A loop that does not use vlmpack's loaders.
        "train_ids": list(train.ids),
        "global_step": 0,
        "dataloader": [{"id": list(train.ids)}],
        "eval_dataloader": [{"id": list(val.ids)}],
        "vqa_dataset": [{"input_ids": ids[:n], "labels": ids[:n]} for n in range(5, 20)],
        **dict.fromkeys("qkv", torch.ones(1, 1, 1024, 2)),
    }
