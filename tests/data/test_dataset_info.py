"""LLaMA-Factory's dataset_info.json, read as a recipe."""

import json
from collections import Counter

import pytest
from support import data as tiny
from support.records import read_record

import vlmpack
from vlmpack.errors import DataError, SettingsError
from vlmpack.sources import ReadOptions
from vlmpack.sources.dataset_info import read_dataset_info

pytestmark = pytest.mark.filterwarnings("error::vlmpack.errors.VlmpackWarning")
FILE = {"file_name": "a.jsonl"}


def alpaca(count, first=0):
    return [{"instruction": f"Q{n}", "input": "", "output": "red"} for n in range(first, count)]


@pytest.fixture
def load(tmp_path):
    def load(entries, records=None, **options):
        tiny.write_jsonl(tmp_path / "a.jsonl", records or alpaca(10))
        path = tmp_path / "dataset_info.json"
        path.write_text(json.dumps(entries))
        return vlmpack.load(path, tiny.processor(), text_only=True, num_workers=0, **options)

    return load


def turns(data, sample_id=0):
    return [(turn.role, turn.text) for turn in data.conversation(sample_id).turns]


def questions(data):
    return [turns(data, sample_id)[0][1] for sample_id in data.ids]


def test_alpaca_has_default_columns(load):
    data = load({"a": FILE}, [{"instruction": "Add", "input": "1 and 2", "output": "3"}])
    assert turns(data) == [("user", "Add\n1 and 2"), ("assistant", "3")]


def test_alpaca_with_its_own_columns(load):
    columns = {"prompt": "p", "query": "q", "response": "r", "system": "s", "history": "h"}
    record = {"p": "Add", "q": "1", "r": "2", "s": "Be brief", "h": [["Hi", "Hello"]]}
    assert turns(load({"a": FILE | {"columns": columns}}, [record])) == [
        *(("system", "Be brief"), ("user", "Hi"), ("assistant", "Hello")),
        *(("user", "Add\n1"), ("assistant", "2")),
    ]


@pytest.mark.parametrize("field", ["input", "system"])
def test_a_field_that_the_columns_leave_out_is_named_and_not_read(load, field):
    entries = {"a": FILE | {"columns": {"prompt": "instruction", "response": "output"}}}
    records = [{"instruction": "Add", "output": "3", field: "one and two"}]
    data = load(entries, records)
    assert turns(data) == [("user", "Add"), ("assistant", "3")]
    assert [notice.name for notice in data.notices] == [field]
    assert "one and two" in turns(load(entries, records, columns={field: field}))[0][1]


def test_an_image_that_the_columns_leave_out_is_asked_about(load):
    with pytest.raises(DataError, match="seems to hold an image"):
        load({"a": FILE}, [alpaca(1)[0] | {"images": ["0.png"]}], on_error="raise")


def test_sharegpt_with_tags_and_a_media_folder(load, tmp_path):
    tags = {"role_tag": "who", "content_tag": "said", "user_tag": "u", "assistant_tag": "human"}
    columns = {"messages": "log", "images": "pics"}
    entry = {"file_name": "sets/b.jsonl", "formatting": "sharegpt", "columns": columns}
    entries = {"b": entry | {"tags": tags | {"system_tag": "s", "function_tag": "call"}}}
    log = [("s", "Be brief"), ("u", "<image>What?"), ("human", "red")]
    record = {"log": [{"who": who, "said": said} for who, said in log], "pics": ["0.png"]}
    for folder in ("sets", "media"):
        (tmp_path / folder).mkdir()
    tiny.write_jsonl(tmp_path / "sets/b.jsonl", [record])
    for folder, options in ((tmp_path, {}), (media := tmp_path / "media", {"image_root": media})):
        (folder / "0.png").write_bytes(tiny.image_bytes(0))
        data = load(entries, **options)
        assert turns(data) == [("system", "Be brief"), ("user", "What?"), ("assistant", "red")]
        assert [image.path for image in data.conversation(0).media] == [str(folder / "0.png")]


def test_subset_chooses_entries_and_a_folder_is_read_whole(load, tmp_path):
    (tmp_path / "b[1]").mkdir()
    tiny.write_jsonl(tmp_path / "b[1]/test.jsonl", alpaca(21, 20))
    tiny.write_jsonl(tmp_path / "b[1]/train.jsonl", alpaca(31, 30))
    entries = {"a": FILE, "b": {"file_name": "b[1]"}, "pairs": FILE | {"ranking": True}}
    data = load(entries, alpaca(1), subset="b, a")
    assert questions(data) == ["Q20", "Q30", "Q0"]
    assert data.sources == (("b", 0), ("a", 2))
    with pytest.raises(SettingsError, match=r"has 3 entries.*subset=.*a, b, pairs"):
        load(entries)
    with pytest.raises(SettingsError, match=r"no entry 'pair'.*: pairs\."):
        load(entries, subset="a,pair")
    with pytest.raises(SettingsError, match="Leave split and layout out"):
        load(entries, subset="a", split="test")


def test_a_hub_entry_gets_its_subset_split_and_folder(load, tmp_path, command_line):
    repository = tmp_path / "repository"  # `datasets` reads a folder as it does a hub repository
    for number, name in enumerate(("x/train", "x/test", "y/train", "y/test")):
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        tiny.write_jsonl(repository / f"{name}.jsonl", alpaca(number + 1, number))
    configs = [{"config_name": name, "data_dir": name} for name in "xy"]
    hub = {"hf_hub_url": str(repository), "ms_hub_url": "other/hub", **FILE}
    assert questions(load({"a": hub | {"folder": "y"}})) == ["Q2"]
    (repository / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert questions(load({"a": hub | {"subset": "y", "split": "test"}})) == ["Q3"]
    status, out, _ = command_line("check", str(tmp_path / "dataset_info.json"), "--json")
    assert (status, json.loads(out)["records"]) == (0, 1)


@pytest.mark.parametrize(("wanted", "times"), [(4, {1: 4}), (10, {1: 10}), (23, {2: 7, 3: 3})])
def test_num_samples_is_what_an_epoch_holds(load, wanted, times):
    data = load({"a": FILE | {"num_samples": wanted}})
    loader = vlmpack.Loader(data, max_tokens=256, num_workers=0)
    assert Counter(Counter(tiny.ids_in(loader)).values()) == times
    assert len(data) == min(wanted, 10)
    assert wanted >= 10 or list(data.ids) != list(range(wanted))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (FILE | {"ranking": True}, "pairs need ranking, and the columns chosen and rejected"),
        (FILE | {"columns": {"chosen": "x", "rejected": "y"}}, "pairs need ranking"),
        (FILE | {"columns": {"kto_tag": "x"}}, "has kto_tag, and"),
        *((FILE | {key: "x/y"}, f"{key} is not") for key in ("ms_hub_url", "script_url")),
        (FILE | {"columns": {"response": "text"}}, "its columns need a prompt"),
        (FILE | {"columns": {"prompt": 3}}, "each of its columns must be text"),
        (FILE | {"columns": ["prompt"]}, "columns must be an object"),
        (FILE | {"formatting": "chat"}, "formatting must be alpaca or"),
        (FILE | {"split": "train[:5]"}, "a file has no split"),
        (FILE | {"num_samples": 0}, "1 or more"),
        (FILE | {"num_samples": "5"}, "a whole number"),
        ({"file_name": "gone.json"}, "there is no .*gone.json"),
        ("a.jsonl", "needs a file_name"),
    ],
)
def test_what_cannot_be_honoured_is_refused(load, entry, message):
    with pytest.raises(DataError, match=f"dataset_info.json, entry 'b': .*{message}"):
        load({"a": FILE, "b": entry}, subset="b")


def test_keys_that_llama_factory_passes_over_have_no_effect(load):
    entry = {"formatting": "openai", "columns": {"image": "x"}, "tags": {"role": "x"}}
    assert len(load({"a": FILE | entry | {"file_sha1": "0"}}, [tiny.llava_record("Q")])) == 1


def test_broken_json_is_explained_and_a_stream_refuses_the_file(load, tmp_path):
    load({"a": FILE})
    path = tmp_path / "dataset_info.json"
    with pytest.raises(SettingsError, match="describes a mixture"):
        vlmpack.stream(path, tiny.processor(), max_tokens=256)
    path.write_text('{"a": {"file_name": "a.jsonl",}}')
    with pytest.raises(DataError, match=r"cannot read it as JSON.*line 1"):
        vlmpack.load(path, tiny.processor())


def read_entry(folder, entry, record):
    (folder / "own.jsonl").write_text(json.dumps(record))
    (path := folder / "dataset_info.json").write_text(
        json.dumps({"own": {"file_name": "own.jsonl", **entry}})
    )
    (found,) = read_dataset_info(path, ReadOptions()).values()
    return read_record(record, ReadOptions(**found.options))


def test_pairs_and_plain_text_are_read(tmp_path):
    columns = {"prompt": "q", "chosen": "good", "rejected": "bad"}
    record = {"q": "2 + 2?", "good": "4", "bad": "5"}
    pair = read_entry(tmp_path, {"ranking": True, "columns": columns}, record)
    assert [turn.text for turn in pair.turns + pair.rejected] == ["2 + 2?", "4", "2 + 2?", "5"]
    document = read_entry(tmp_path, {"columns": {"prompt": "body"}}, {"body": "Once."})
    assert document.is_document
    assert document.turns[0].text == "Once."


def test_tools_are_read_under_the_entrys_names(tmp_path):
    said = [("human", "Time?"), ("call", '{"name": "now", "arguments": {}}'), ("seen", "9")]
    turns = [{"from": role, "value": text} for role, text in (*said, ("gpt", "Nine."))]
    entry = {
        "formatting": "sharegpt",
        "columns": {"messages": "conversations", "tools": "schemas"},
        "tags": {"function_tag": "call", "observation_tag": "seen"},
    }
    schemas = '[{"name": "now", "parameters": {}}]'
    sample = read_entry(tmp_path, entry, {"conversations": turns, "schemas": schemas})
    assert [turn.role for turn in sample.turns] == ["user", "assistant", "tool", "assistant"]
    assert sample.turns[1].tool_calls[0].name == "now"
    assert '"now"' in sample.tools[0]
