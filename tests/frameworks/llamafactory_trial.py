"""examples/with_llamafactory.py on two processes. Run it with scripts/try_framework.py.

It also compares vlmpack's reading of dataset_info.json with LLaMA-Factory's own. To add its demo
data, set LLAMAFACTORY_DATA to the data folder of a clone.
"""

import json
import os
import re
from pathlib import Path

import yaml
from frameworks import tuning
from llamafactory.data.converter import get_dataset_converter
from llamafactory.data.parser import get_dataset_list
from llamafactory.hparams import DataArguments
from support.processes import ROOT, torchrun

import vlmpack
from vlmpack.errors import DataError


def theirs(folder, name):
    [entry] = get_dataset_list([name], str(folder))
    convert = get_dataset_converter(entry.formatting, entry, DataArguments(dataset_dir=str(folder)))
    text = (folder / entry.dataset_name).read_text()
    records = json.loads(text) if text.startswith("[") else map(json.loads, text.splitlines())
    for sample in map(convert, records):
        turns = [("system", sample["_system"])] if sample["_system"] else []
        turns += [(m["role"], m["content"]) for m in sample["_prompt"] + sample["_response"]]
        yield turns, sample["_images"] or []


def ours(sample):
    turns = [
        (turn.role, "".join(p if isinstance(p, str) else "<image>" for p in turn.parts))
        for turn in sample.turns
    ]
    return turns, [image.path for image in sample.media]


def compare_reading(folder):
    catalogue = folder / "dataset_info.json"
    for name, entry in json.loads(catalogue.read_text()).items():
        if "file_name" not in entry:
            continue
        try:
            data = vlmpack.load(catalogue, tuning.MODEL, subset=name, text_only=True)
        except DataError as error:
            assert "not supported" in str(error), error
            print(f"{name}: refused:{re.split(r'entry .*?:', str(error))[-1]}")
            continue
        expected = list(theirs(folder, name))
        assert [ours(data.conversation(n)) for n in data.ids] == expected, name
        print(f"{name}: {len(expected)} samples, read as LLaMA-Factory reads them")


tuning.make_model()
tuning.write_data("train.jsonl")
tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user"}
entry = {
    "file_name": "train.jsonl",
    "formatting": "sharegpt",
    "columns": {"messages": "messages", "images": "images"},
    "tags": tags | {"assistant_tag": "assistant"},
}
Path("dataset_info.json").write_text(json.dumps({"pictures": entry}))
compare_reading(Path.cwd())
if demo := os.environ.get("LLAMAFACTORY_DATA"):
    compare_reading(Path(demo))

changes = {
    "model_name_or_path": str(tuning.MODEL),
    "dataset_dir": ".",
    "dataset": "pictures",
    "cutoff_len": 384,
    "gradient_accumulation_steps": 2,
    "learning_rate": 3e-3,
    "logging_steps": 1,
    "use_cpu": True,
}
example = yaml.safe_load((ROOT / "examples/llamafactory.yaml").read_text())
Path("sft.yaml").write_text(yaml.safe_dump(example | changes))
torchrun(2, ROOT / "examples/with_llamafactory.py", "sft.yaml")
tuning.check_run("LLaMA-Factory, LoRA, 2 processes", "run", epochs=2)

lost = {"template": "qwen2_vl", "image_max_pixels": 4096, "use_dft_loss": True}
Path("sft.yaml").write_text(yaml.safe_dump(example | changes | lost | {"output_dir": "refused"}))
done = torchrun(1, ROOT / "examples/with_llamafactory.py", "sft.yaml", check=False)
assert "cannot honour image_max_pixels, template, use_dft_loss." in done.stderr, done.stderr
print("Settings that would be lost are refused.")
