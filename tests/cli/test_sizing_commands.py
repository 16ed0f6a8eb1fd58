"""The commands that size a run beforehand and judge it afterwards."""

import json
import runpy
import sys

import pytest
from support import data as tiny
from support.processes import ROOT

import vlmpack


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sizing")
    tiny.model().save_pretrained(folder / "model")
    tiny.processor().save_pretrained(folder / "model")
    return tiny.write_llava(folder, 24), "--model", folder / "model"


@pytest.fixture
def result_of(command_line):
    def run(*words):
        status, out, err = command_line(*words, "--json")
        assert status == 0, err
        return json.loads(out)

    return run


def test_fit_counts_the_memory_that_lora_and_checkpointing_save(files, result_of, command_line):
    how = ("fit", *files, "--most-tokens", 256, "--device", "cpu")
    whole = result_of(*how)
    assert whole["budgets"]["max_tokens"] == 256 and whole["samples_per_second"] > 0
    for saving in (("--lora-rank", 2), ("--gradient-checkpointing",)):
        assert result_of(*how, *saving)["peak_gb"] < whole["peak_gb"]
    status, _, err = command_line(*how, "--memory-gb", 1e-6)
    assert status and "Not even rows" in err


def test_losses_lists_and_draws_the_highest(files, result_of, tmp_path):
    found = result_of("losses", *files, "--top", 2, "--out", tmp_path / "worst")
    data, model = vlmpack.load(files[0], tiny.processor()), tiny.model()
    alone = {i: model(**data.sample(i)).loss.item() for i in data.ids}
    highest = sorted(alone, key=alone.get, reverse=True)[:2]
    assert [each["id"] for each in found["highest"]] == highest
    assert {path.name for path in (tmp_path / "worst").iterdir()} == {
        f"sample-{i}.png" for i in highest
    }


def test_the_report_forecasts_for_the_users_model_and_batch_size(files, result_of, tmp_path):
    how = ("--max-tokens", 256, "--current-batch-size", 6, "--out", tmp_path / "a.html")
    forecast = result_of("report", *files, *how)["forecast"]
    assert forecast["batch_size"] == 6 and forecast["now"][0]["tower"] > 0
    assert list(forecast["gains"]) == ["packing", "share_prefix", "each image once a pass"]
    assert "run batches of 6 without vlmpack" in (tmp_path / "a.html").read_text()
    adapted = result_of(
        "report", *files, *how, "--lora-rank", 4, "--num-train-epochs", 3, "--no-suggest"
    )
    assert adapted["forecast"]["gains"]["vision_cache"] > 1
    assert "--lora-r 4 --num-train-epochs 3" in adapted["command"]


def test_plan_chooses_the_accumulation(tmp_path, command_line):
    (tmp_path / "sizes.csv").write_text("tokens,count\n25,640\n")
    how = ("--sizes", tmp_path / "sizes.csv", "--max-tokens", 100, "--world-size", 2)
    status, out, _ = command_line("plan", *how, "--samples-per-step", 32, "--json")
    assert status == 0 and json.loads(out)["steps"] == 640 // 32


def test_the_whole_example_saves_what_generation_needs(files, tmp_path, monkeypatch, capsys):
    how = ("--out", tmp_path, "--eval-size", 4, "--max-new-tokens", 2, "--learning-rate", 0.02)
    monkeypatch.setattr(sys, "argv", ["example", *map(str, (*files, *how))])
    names = runpy.run_path(str(ROOT / "examples/lora_to_answers.py"))
    assert names["after"]["eval_loss"] < names["before"]["eval_loss"]
    saved = vlmpack.load(files[0], tmp_path)
    assert saved.index.tokens.tolist() == names["data"].index.tokens.tolist()
    assert capsys.readouterr().out.count("reference:") == 4
