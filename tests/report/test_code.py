"""The code on the page is run as it stands there."""

import html
import re
import runpy
from pathlib import Path

import pytest
import torch
from PIL import Image
from support import kits
from support.data import llava_record, model, processor, write_jsonl, write_llava
from support.processes import ROOT

from vlmpack.planning import Planner, PlanSettings
from vlmpack.report.snippet import LoadArguments, command, script, without_secrets


def run_code(page):
    names = {}
    exec(html.unescape(re.search(r'class="code">(.*?)</pre>', page.read_text(), re.S)[1]), names)
    return names


def test_the_code_trains_on_the_plan_that_the_page_describes(report, tmp_path, tiny_model):
    path = write_llava(tmp_path, 16, name='it\'s "odd" <b>.jsonl')
    figures, page = report(
        *(path, "--processor", tiny_model, "--max-tokens", 200, "--grad-accum", 2, "--seed", 3),
        *("--eval-size", 4, "--epoch", 1, "--train-on", "all", "--overlong", "cut"),
        *("--strategy", "ffd", "--cost-weights", "images=2", "--no-dummy-image"),
    )
    names = run_code(page)
    loader = names["loader"]
    assert (len(loader), loader.epoch, len(names["val"])) == (figures["batches"], 1, 4)
    assert loader.data.index.tokens[loader.data.ids].sum() == figures["tokens"]
    assert (loader.settings.seed, loader.settings.cost_weights.images) == (3, 2)
    assert {int(state["step"]) for state in names["optimizer"].state.values()} == {figures["steps"]}
    assert not torch.equal(names["model"].lm_head.weight.cpu(), model().lm_head.weight)


def test_the_code_has_the_options_that_the_headline_counts_on(report, tmp_path, tiny_model):
    Image.new("RGB", (90, 90)).save(tmp_path / "a.png")
    records = [llava_record(f"<image>Is it {n}?", "red " * n, "a.png") for n in range(1, 9)]
    records.append(llava_record("Too long?", "red " * 400))
    flags = ["--processor", tiny_model, "--max-tokens", 300]
    figures, page = report(write_jsonl(tmp_path / "a.jsonl", records), *flags)
    assert figures["forecast"]["gains"]["share_prefix"] > 1.5
    names = run_code(page)
    assert names["loader"].settings.share_prefix and "logits_to_keep" in names["batch"]
    assert len(names["loader"]) < figures["batches"]
    assert len(names["loader"].skipped) == figures["left_out"] == 1


def test_the_code_for_several_ranks_joins_the_job_that_torchrun_describes(
    report, tmp_path, tiny_model, monkeypatch
):
    flags = ["--processor", tiny_model, "--max-tokens", 200, "--world-size", 2]
    _, page = report(write_llava(tmp_path, 6), *flags)
    job = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1"}
    for name, value in (job | {"MASTER_PORT": 0, "GLOO_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(name, str(value))
    names = run_code(page)
    assert isinstance(names["model"], torch.nn.parallel.DistributedDataParallel)
    assert names["outputs"].loss.isfinite()
    assert not torch.distributed.is_initialized()


def test_the_code_for_a_custom_model_gives_batches_of_square_images(report, tmp_path):
    kits.processor("text").save_pretrained(tmp_path / "tokenizer")
    flags = ["--processor", "tokenizer", "--image-size", 16, "--image-tokens", 4]
    figures, page = report(write_llava(tmp_path, 6), *flags, "--max-tokens", 128)
    names = run_code(page)
    assert names["batch"].step == figures["steps"] - 1
    assert names["batch"]["pixel_values"].shape[-2:] == (16, 16)


def test_the_code_for_a_text_model_loads_it(report, tmp_path):
    for part in (kits.processor("text"), kits.model("text")):
        part.save_pretrained(tmp_path / "text")
    path = write_jsonl(tmp_path / "a.jsonl", [llava_record("Hello?")])
    _, page = report(path, "--processor", "text", "--max-tokens", 128)
    assert run_code(page)["outputs"].loss.isfinite()
    assert "=False" not in page.read_text()


def test_the_code_for_pairs_learns_to_prefer_or_says_that_it_does_not(report, tmp_path, tiny_model):
    pairs = [{"prompt": f"Is it {n}?", "chosen": "red", "rejected": "blue"} for n in range(4)]
    flags = ["--processor", tiny_model, "--max-tokens", 128, "--strategy", "pad"]
    names = run_code(report(write_jsonl(tmp_path / "a.jsonl", pairs), *flags)[1])
    assert names["margins"].item() > 0
    write_jsonl(tmp_path / "b.jsonl", [llava_record("Hello?")])
    figures, page = report("*.jsonl", *flags)
    assert "so it leaves them out" in figures["code"]
    names = run_code(page)
    assert len(names["data"]) == 1 and names["outputs"].loss.isfinite()


def test_the_code_for_sizes_makes_the_same_plan_and_a_loader(report, tmp_path):
    (tmp_path / "s.csv").write_text("tokens,count\n50,30\n70,20\n")
    figures, page = report("--sizes", "s.csv", "--max-tokens", 256, "--world-size", 2, "--seed", 5)
    names = run_code(page)
    settings = PlanSettings(max_tokens=256, world_size=2, seed=5)
    assert names["plan"].fingerprint == Planner(names["sizes"], settings).plan().fingerprint
    assert names["plan"].steps == figures["steps"]
    assert names["make_loader"](write_llava(tmp_path, 3), processor()).settings.seed == 5


@pytest.mark.parametrize(
    "url", ["https://me:hush@data.test/a.tar", "https://data.test/a.tar?s=hush"]
)
def test_credentials_are_left_to_the_environment(url):
    options = {"storage_options": {"secret": "hush"}, "token": "hush", "image_root": url}
    origin = LoadArguments(source=url, processor="m", options=options)
    code = script(origin, PlanSettings(max_tokens=8))
    compile(code, "train.py", "exec")
    assert "hush" not in code + command(origin, PlanSettings(max_tokens=8))
    assert "import json\nimport os" in code
    assert without_secrets(f"{url}, row 3") == "https://data.test/a.tar, row 3"


def test_the_script_redraws_the_manual_s_picture(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("docs").mkdir()
    runpy.run_path(ROOT / "scripts/padding_picture.py")
    assert Path("docs/padding.png").stat().st_size < 100_000
    assert Image.open("docs/padding.png").size == Image.open(ROOT / "docs/padding.png").size
