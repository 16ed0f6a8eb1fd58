"""`vlmpack verify` on saved models."""

import json
from functools import partial
from unittest import mock

import pytest
from support import data, kits

from vlmpack import verification


@pytest.fixture
def run(command_line):
    return partial(command_line, "verify")


def saved(name, folder, model=None):
    kits.processor(name).save_pretrained(folder)
    (model or kits.model(name)).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("name", "flags", "attention", "dtype"),
    [
        ("text", "", "vlmpack_sdpa", "float32"),
        ("idefics3", "--attn-implementation eager --dtype bfloat16", "eager", "bfloat16"),
        ("qwen3-vl", "--attn-implementation packed --batch-size 2", "vlmpack_sdpa", "float32"),
        ("qwen2-vl", "--share-prefix --logits labels", "vlmpack_sdpa", "float32"),
        ("lfm2-vl", "", "vlmpack_sdpa", "float32"),
        ("paligemma", "", "vlmpack_eager", "float32"),
        ("gemma3", "--padding none --device cpu --batches 2", "vlmpack_sdpa", "float32"),
    ],
)
def test_generated_data_serves_any_model(run, tmp_path, name, flags, attention, dtype):
    status, out, err = run("--model", saved(name, tmp_path), "--json", *flags.split())
    result = json.loads(out)
    assert (status, result["passed"], result["notes"]) == (0, True, [])
    assert (result["attention"], result["dtype"]) == (attention, dtype)
    assert ("--dtype float32" in err) == ((result["device"], dtype) == ("cpu", "bfloat16"))


def test_what_training_switches_on_is_what_is_verified(run, tmp_path):
    with mock.patch.object(verification, "verify", wraps=verification.verify) as verify:
        assert run("--model", saved("idefics3", tmp_path))[0] == 0
    loader = verify.call_args.args[1]
    assert loader.options.logits == "labels"
    assert any(batch.shares_prefix for batch in loader)


def test_the_users_data_is_used_if_given(run, tmp_path):
    model, source = saved("llava", tmp_path / "model"), data.write_llava(tmp_path, 9)
    status, out, _ = run("--model", model, source)
    assert (status, out.split(":")[0]) == (0, "PASSED")
    status, out, _ = run("--model", model, source, "--max-tokens", 2000)
    assert "Batch of 9 samples" in out


def test_a_failure_exits_with_1_and_says_why(run, tmp_path):
    model = kits.model("text")
    model.lm_head.weight.data.zero_()
    status, out, _ = run("--model", saved("text", tmp_path, model))
    assert status == 1
    assert "INCONCLUSIVE" in out
    assert "Remedy" in out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--dtype int3", "--dtype must be one of"),
        ("--device abacus", "--device abacus cannot be used"),
        ("--attn-implementation quick", "is not supported"),
        ("--padding some", "padding must be"),
    ],
)
def test_a_mistake_exits_with_2(run, tmp_path, flags, words):
    status, _, error = run("--model", saved("text", tmp_path), *flags.split())
    assert status == 2
    assert words in error


def test_a_folder_without_a_model_exits_with_2(run, tmp_path):
    status, _, error = run("--model", tmp_path)
    assert status == 2
    assert "Cannot load the model" in error
