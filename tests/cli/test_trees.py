"""The commands on preference pairs, video, and models with needs of their own."""

import json

import pytest
from support import data as tiny, kits, video

PAIR = {"prompt": "Which?", "chosen": "red", "rejected": "blue green"}
PADDED = ("--pad-to-multiple-of", 64)


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("model"), tiny.processor(), tiny.model())


@pytest.fixture
def run(command_line, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl(tmp_path / "pairs.jsonl", [PAIR | {"prompt": f"{n}?"} for n in range(4)])
    return command_line


def test_verify_gives_pairs_the_attention_that_they_need(run, model):
    status, output, _ = run("verify", "pairs.jsonl", "--model", model, *PADDED, "--json")
    assert (status, json.loads(output)["attention"]) == (0, "vlmpack_sdpa")


def test_verify_gives_recurrent_layers_the_attention_that_they_need(run, tmp_path):
    folder = saved(tmp_path / "model", kits.processor("lfm2-vl"), kits.model("lfm2-vl"))
    assert run("verify", "--model", folder)[0] == 0


def test_a_dry_run_refuses_to_pack_what_the_loader_would_not(run, tmp_path):
    folder = saved(tmp_path / "model", kits.processor("mllama"), kits.model("mllama").config)
    flags = [tiny.write_llava(tmp_path, 2), "--processor", folder, "--max-tokens", 300]
    for command in ("plan", "report"):
        status, _, errors = run(command, *flags)
        assert (status, "by-length" in errors) == (2, True)
    assert run("plan", *flags, "--strategy", "by-length")[0] == 0


def test_a_rejected_answer_is_counted_apart_and_has_no_part_in_a_loss(run, model, tmp_path):
    show = ["show", "pairs.jsonl", "--processor", model, "--sample", 0]
    facts = json.loads(run(*show, "--json")[1])
    marked = sum(span["tokens"] for span in facts["spans"] if span["trained"])
    rejected = marked - facts["label_tokens"]
    assert f"The {marked} tokens in [[ ]] are trained on, {rejected} of them as" in run(*show)[1]
    run("report", "pairs.jsonl", "--processor", model, "--max-tokens", 200)
    assert f"trained on and {rejected} rejected" in (tmp_path / "report.html").read_text()
    listed = run("losses", "pairs.jsonl", "--model", model)[1]
    assert "red" in listed and "blue" not in listed


def test_the_report_calls_a_video_a_video(run, tmp_path):
    folder = saved(tmp_path / "model", video.processor("qwen2-vl"))
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [video.record([video.write(tmp_path / "a.mp4")])])
    assert run("report", path, "--processor", folder, "--max-tokens", 200)[0] == 0
    assert "trained on, 1 video<" in (tmp_path / "report.html").read_text()
