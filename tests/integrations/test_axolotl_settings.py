"""How the Axolotl plugin reads a configuration. scripts/try_framework.py runs Axolotl itself."""

import pytest
import yaml
from support import data as tiny
from support.processes import ROOT

from vlmpack.errors import SettingsError, VlmpackWarning
from vlmpack.integrations.axolotl.settings import load_data, read_settings

EXAMPLE = yaml.safe_load((ROOT / "examples/axolotl.yaml").read_text()) | {"dataset_num_proc": 1}
ENTRY = EXAMPLE["datasets"][0]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_llava(tmp_path, 20)


def loaded(max_tokens=4096, **changes):
    written = EXAMPLE | changes
    return load_data(written, read_settings(written), tiny.processor(), max_tokens=max_tokens)


def test_the_example_s_settings():
    settings = read_settings(EXAMPLE | {"pad_to_sequence_len": True, "sample_packing": False})
    assert settings.packing == {"max_images": 32, "padding": "max_tokens"}
    assert settings.audit == "run/logs"


@pytest.mark.parametrize(("size", "held_out"), [(0.25, 5), (3, 3), (0, 0)])
def test_val_set_size_is_a_share_or_a_count(size, held_out):
    train, val = loaded(val_set_size=size)
    assert (len(train), len(val or ())) == (20 - held_out, held_out)


def test_test_datasets_weights_and_images_from_the_working_folder(tmp_path):
    (tmp_path / "sets").mkdir()
    for first in (20, 22):
        tiny.write_llava(tmp_path, 2, name=f"sets/{first}.jsonl", first=first)
    tests = [{"path": "sets", "data_files": ["sets/20.jsonl", "sets/22.jsonl"], "split": "train"}]
    train, val = loaded(val_set_size=0, datasets=[ENTRY | {"weight": 0.5}], test_datasets=tests)
    assert (len(train), len(val)) == (10, 4)
    assert val.conversation(3).media[0].path == str(tmp_path / "23.jpg")


def test_an_entry_s_names_for_fields_and_roles(tmp_path):
    turns = [("client", "Hi", None), ("agent", "red", False), ("client", "So?", None)]
    log = [dict(zip(("who", "said", "on"), t, strict=True)) for t in [*turns, ("agent", "a", True)]]
    tiny.write_jsonl(tmp_path / "train.jsonl", [{"log": log, "note": "Not read."}])
    entry = {
        "field_messages": "log",
        "message_property_mappings": {"role": "who", "content": "said"},
        "message_field_training": "on",
        "roles": {"user": ["client"], "assistant": ["agent"], "tool": ["tool"]},
        "roles_to_train": ["agent"],
        "vlmpack": {"ignore_fields": ["note"]},
    }
    own = {"load": {"text_only": True}}
    train, _ = loaded(datasets=[ENTRY | entry], val_set_size=0, vlmpack=own)
    answers = [turn for turn in train.conversation(0).turns if turn.role == "assistant"]
    assert [(turn.text, turn.weight) for turn in answers] == [("red", 0), ("a", 1)]
    assert not train.notices


def test_train_on_inputs_and_cutting(tmp_path):
    assert loaded(train_on_inputs=True)[0].family.options.train_on == "all"
    record = tiny.llava_record("Hi")
    tiny.write_jsonl(tmp_path / "train.jsonl", [{"conversations": record["conversations"] * 20}])
    own = {"load": {"overlong": "cut", "text_only": True}}
    with pytest.warns(VlmpackWarning, match="1 conversations were"):
        assert 0 < loaded(64, val_set_size=0, vlmpack=own)[0].index.tokens[0] <= 64


def test_every_conflict_is_named_at_once():
    changes = {
        "sample_packing": True,
        "image_size": 512,
        "rl": "dpo",
        "context_parallel_size": 2,
        "attn_implementation": "xformers",
        "eval_sequence_len": 512,
        "excess_length_strategy": "truncate",
    }
    with pytest.raises(SettingsError) as caught:
        read_settings(EXAMPLE | changes | {"tensor_parallel_size": 1})
    assert {line[2:].split(":")[0] for line in str(caught.value).splitlines()[1:]} == set(changes)


def test_a_setting_with_no_effect_is_named():
    with pytest.warns(VlmpackWarning, match="no effect: dataset_prepared_path"):
        read_settings(EXAMPLE | {"dataset_prepared_path": "prepared"})


@pytest.mark.parametrize("own", [{"max_image": 3}, {"varlen": False}, {"load": "x"}, True])
def test_unknown_and_unsafe_settings_of_our_own_are_refused(own):
    with pytest.raises(SettingsError, match=r"has no setting|must hold settings"):
        read_settings(EXAMPLE | {"vlmpack": own})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"type": "alpaca"}, "only type: chat_template"),
        ({"train_on_eos": "last"}, "only train_on_eos: turn"),
        ({"drop_system_message": True}, "cannot honour drop_system_message"),
        ({"shards": 2}, "cannot honour shards"),
        ({"roles_to_train": ["assistant", "user"]}, "must be the assistant"),
        ({"roles_to_train": []}, "must be the assistant"),
        ({"chat_template": "chatml"}, "Move it to the top level"),
        ({"message_property_mappings": {"name": "n"}}, "only role and content"),
        ({"split": "train[:10%]"}, "a file is read whole"),
        ({"revision": "main"}, "only a hub dataset"),
        ({"path": None}, "give it a path"),
    ],
)
def test_what_an_entry_cannot_have(changes, message):
    with pytest.raises(SettingsError, match=f"datasets, entry 2: .*{message}"):
        loaded(datasets=[ENTRY, ENTRY | changes])
