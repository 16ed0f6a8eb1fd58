import json

import pyarrow.parquet as pq
import pytest
from PIL import Image
from support.data import ids_in, llava_record, processor, write_jsonl, write_llava
from support.processes import python

import vlmpack
from vlmpack import cli


@pytest.fixture
def run(command_line, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return command_line


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processor")
    processor().save_pretrained(folder)
    return ["--processor", folder]


@pytest.mark.parametrize("command", [command.__name__ for command in cli.COMMANDS])
def test_every_command_s_help_has_an_example_and_json(run, command):
    status, output, _ = run(command, "--help")
    assert status == 0
    assert f"Example: vlmpack {command}" in output
    assert "--json" in output


def test_import_and_help_load_no_heavy_library_and_sizes_need_no_torch(tmp_path):
    (tmp_path / "sizes.csv").write_text("tokens,count\n5,3\n7,2\n")
    script = """
import contextlib, sys, vlmpack, vlmpack.cli
assert not {"numpy", "torch", "pyarrow"} & set(sys.modules)
sys.argv = ["vlmpack", "plan", "--sizes", "sizes.csv", "--max-tokens", "12", "--json"]
with contextlib.suppress(SystemExit):
    vlmpack.cli.main()
assert not {"torch", "transformers"} & set(sys.modules)
"""
    assert json.loads(python("-c", script, cwd=tmp_path).stdout)["rows"] == 3


def test_show_marks_what_is_trained_on_and_saves_a_picture(run, tiny, tmp_path):
    path = write_llava(tmp_path, 3)
    status, output, _ = run("show", path, *tiny, "--sample", 2, "--out", "new/s.png")
    assert status == 0
    assert "<image>*16" in output
    assert "Question 2?" in output
    assert output.count("[[") == 2
    assert "red green blue<end_of_utterance>]]" in output
    assert Image.open(tmp_path / "new/s.png").width > 500


@pytest.mark.parametrize("command", ["check", "show"])
def test_check_and_show_print_what_each_field_is_used_for(run, tiny, tmp_path, command):
    first = {"id": 1, "question": "Q", "answer": "A", "note": "N", "remark": "T"}
    path = write_jsonl(tmp_path / "a.jsonl", [first, {"id": 2, "question": "R", "answer": "B"}])
    arguments = [command, path, *tiny, "--ignore-fields", "note", "--option", "text_only=true"]
    arguments += ["--sample", 0] * (command == "show")
    uses = {"question": "question", "answer": "answer", "id": "metadata"}
    uses |= {"note": "ignored", "remark": "passed over"}
    output = run(*arguments)[1]
    assert all(f"  {field} -> {use}" in output for field, use in uses.items())
    assert ("passed over (1 of 2 records)" in output) == (command == "check")
    listed = json.loads(run(*arguments, "--json")[1])["fields"]
    assert {entry["field"]: entry["use"] for entry in listed} == uses


def test_show_takes_users_text_as_text(run, tiny, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [llava_record("[/bold] $\\frac{$ \x1b[2J", ":smile:")])
    status, output, _ = run("show", path, *tiny)
    assert status == 0
    assert "[/bold] $\\frac{$ \\x1b[2J" in output
    assert ":smile:" in output
    assert (tmp_path / "sample-0.png").exists()


def test_plan_is_the_plan_that_loaders_follow(run, tiny, tmp_path):
    path = write_llava(tmp_path, 30)
    settings = ["--max-tokens", 400, "--world-size", 2, "--grad-accum", 2, "--seed", 3]
    files = ["--out", "plan.parquet", "--plot", "plan.png"]
    status, output, _ = run(
        "plan",
        path,
        *tiny,
        *settings,
        *files,
        "--eval-size",
        5,
        "--epoch",
        1,
        "--step",
        0,
        "--json",
    )
    assert status == 0
    lines = pq.read_table(tmp_path / "plan.parquet").to_pylist()
    train, _ = vlmpack.load(path, processor()).split(eval_size=5, seed=3)
    seen = []
    for rank in range(2):
        loader = vlmpack.Loader(train, 400, rank=rank, world_size=2, grad_accum=2, seed=3)
        loader.set_epoch(1)
        seen += [(i, batch.step, rank) for batch in loader for i in ids_in([batch])]
    assert sorted(seen) == sorted((line["sample"], line["step"], line["rank"]) for line in lines)
    summary = json.loads(output)
    assert summary["batches"] == len(loader)
    assert summary["step_samples"] == loader.samples_in_step(0)
    assert (tmp_path / "plan.png").exists()


def test_plan_says_what_is_left_out_and_why(run, tiny, tmp_path):
    lines = [llava_record("a"), llava_record("b", "red " * 300), llava_record("c", image="no.png")]
    path = write_jsonl(tmp_path / "a.jsonl", lines)
    tiny = [*tiny, "--on-error", "skip"]
    status, output, _ = run("plan", path, *tiny, "--max-tokens", 100)
    assert status == 0
    for expected in (
        "steps",
        "padding",
        "idle",
        "line 3: missing image",
        "line 2: its",
        "raise max_t",
    ):
        assert expected in output
    summary = json.loads(run("plan", path, *tiny, "--max-tokens", 100, "--json")[1])
    assert summary["left_out"] == 2
    assert sorted(entry["id"] for entry in summary["skipped"]) == [1, 2]


def test_plan_suggests_the_least_limits_that_keep_every_sample(run, tiny, tmp_path):
    path = write_llava(tmp_path, 4)
    write_jsonl(path, [llava_record("<image>a", image="0.jpg"), llava_record("b", "red " * 300)])

    def plan(max_tokens, max_sample_tokens):
        limits = ["--max-tokens", max_tokens, "--max-sample-tokens", max_sample_tokens]
        return json.loads(run("plan", path, *tiny, *limits, "--json")[1])

    hints = {hint["setting"]: hint["value"] for hint in plan(250, 200)["suggestions"]}
    row, sample = hints["max_tokens"], hints["max_sample_tokens"]
    assert plan(row, sample)["left_out"] == 0
    assert plan(row - 1, sample)["left_out"] == plan(row, sample - 1)["left_out"] == 1


def test_plan_shows_each_source_s_real_share(run, tiny, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [llava_record(f"a{n}") for n in range(10)])
    write_jsonl(tmp_path / "b.jsonl", [llava_record(f"b{n}") for n in range(30)])
    (tmp_path / "mix.yaml").write_text(
        "sources:\n- {path: a.jsonl, name: a, weight: 3}\n- {path: b.jsonl, name: b, weight: 1}"
    )
    summary = json.loads(run("plan", "mix.yaml", *tiny, "--max-tokens", 100, "--json")[1])
    assert summary["source_shares"] == {"a": 0.75, "b": 0.25}


def test_index_fills_the_cache_for_load(run, tiny, tmp_path, cache):
    path = write_llava(tmp_path, 4)
    summary = json.loads(run("index", path, *tiny, "--json")[1])
    files = set(cache.rglob("*.arrow"))
    assert vlmpack.load(path, tiny[1]).fingerprint == summary["fingerprint"]
    assert set(cache.rglob("*.arrow")) == files
    assert summary["samples"] == 4


def test_check_lists_every_kind_of_fault_in_one_pass(run, tiny, tmp_path):
    path = write_llava(tmp_path, 4)
    (tmp_path / "1.jpg").write_bytes((tmp_path / "1.jpg").read_bytes()[:900])
    (tmp_path / "2.jpg").write_text("not a picture")
    (tmp_path / "3.jpg").unlink()
    more = [
        llava_record("<image><image>", image="0.jpg"),
        llava_record("Hello", ""),
        llava_record("Hello", "red " * 500),
    ]
    first = path.read_text().splitlines()[0]
    path.write_text(path.read_text() + "\n".join([*map(json.dumps, more), "{broken", first]))
    status, output, _ = run("check", path, *tiny, "--max-tokens", 300, "--decode", "--json")
    faults = json.loads(output)["faults"]
    assert status == 1
    assert [fault["place"] for fault in faults] == [f"{path}, line {n}" for n in range(2, 10)]
    assert len({fault["cause"] for fault in faults[2:]}) == 6
    assert [fault["cause"] for fault in faults[5::2]] == ["over budget", "duplicate"]

    status, output, _ = run("check", path)
    assert status == 1
    assert "line 2:" not in output
    assert "Not checked: tokens" in output


def test_check_passes_sound_data(run, tmp_path):
    status, output, _ = run("check", write_llava(tmp_path, 3), "--decode")
    assert status == 0
    assert "0 of 3 records are bad" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plan --max-tokens 9", "either DATA or --sizes"),
        ("plan --sizes sizes.csv", "--max-tokens"),
        ("plan --sizes sizes.csv --max-tokens 2", "raise max_tokens to 5"),
        ("plan --sizes sizes.csv --max-tokens 2 --samples-per-step 4", "raise max_tokens to 5"),
        ("plan --sizes sizes.csv --max-tokens 9 --strategy best", "choose from"),
        ("plan --sizes sizes.csv --max-tokens 9 --out plan.txt", ".parquet"),
        ("plan --sizes sizes.csv --max-tokens 9 --eval-size 1", "measured already"),
        ("plan --sizes sizes.csv --max-tokens 9 --cost-weights speed=2", "no option 'speed'"),
        ("plan --sizes sizes.csv --max-tokens 9 --step 99", "no step 99"),
        ("plan --sizes absent.csv --max-tokens 9", "absent.csv"),
        ("plan --sizes sizes.csv --max-tokens 9 --out sizes.csv/a.csv", "not a folder"),
        ("plan --sizes sizes.csv --max-tokens 9 --out ./sizes.csv", "is the input"),
        ("check sizes.csv --out sizes.csv", "is the input"),
        ("losses sizes.csv --model ./absent --out sizes.csv", "not a folder"),
        ("plan --sizes sizes.csv --max-tokens many", "--max-tokens"),
        ("show sizes.csv --processor ./absent", "cannot load './absent'"),
        ("demo --out sizes.csv", "error: sizes.csv: File exists"),
        ("check ./absent.jsonl", "absent.jsonl"),
        ("check sizes.csv --columns question", "KEY=VALUE"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(run, tmp_path, arguments, message):
    (tmp_path / "sizes.csv").write_text("tokens\n5\n7\n")
    status, output, errors = run(*arguments.split())
    assert (status, output) == (2, "")
    assert message in errors


def test_the_demo_compares_strategies_and_trains(run, tmp_path):
    status, output, _ = run("demo", "--samples", 80, "--steps", 4, "--json")
    result = json.loads(output)
    padding = {summary["strategy"]: summary["padding"] for summary in result["strategies"]}
    assert status == 0
    assert padding["optimal"] < padding["pad"] < padding["pad-max"]
    assert result["eval_loss_after"] < result["eval_loss_before"]
    assert (tmp_path / "vlmpack-demo/strategies.png").exists()


def test_check_and_the_loader_leave_out_the_same_samples(run, tiny, tmp_path):
    path = write_llava(tmp_path, 1)
    texts = [llava_record("Long?", "red " * words) for words in range(20, 200, 2)]
    write_jsonl(path, [json.loads(path.read_text()), *texts])
    data, left_out = vlmpack.load(path, processor()), []
    for flag, dummy_image in (("--dummy-image", True), ("--no-dummy-image", False)):
        output = run("check", path, *tiny, "--max-tokens", 150, flag, "--json")[1]
        with pytest.warns(vlmpack.VlmpackWarning, match="over budget"):
            loader = vlmpack.Loader(data, 150, dummy_image=dummy_image, overlong="skip")
        left_out.append([fault["id"] for fault in json.loads(output)["faults"]])
        assert left_out[-1] == [entry.id for entry in loader.skipped]
    assert left_out[0] == left_out[1] != []


@pytest.mark.parametrize("command", ["plan", "report", "index", "show", "check"])
def test_escape_codes_in_names_do_not_reach_the_terminal(run, tiny, tmp_path, command):
    names = ["a\x1b[31m.jsonl", "b\x1b]0;x\x07.jsonl"]
    for name in names:
        write_llava(tmp_path, 3, name=name)
    (tmp_path / "mix.yaml").write_text(json.dumps({"sources": names}))
    budget = ["--max-tokens", 300, "--no-suggest"] if command in ("plan", "report") else []
    _, output, errors = run(command, "mix.yaml", *tiny, *budget)
    assert "\\x1b" in output
    assert not {"\x1b", "\x07"} & set(output + errors)


@pytest.mark.parametrize("setting", ["size=abc", "max_image_size=-3", "image_mean=abc"])
def test_an_unusable_processor_setting_is_the_user_s_error(run, tiny, tmp_path, setting):
    status, _, errors = run("index", write_llava(tmp_path, 1), *tiny, "--processor-kwargs", setting)
    assert (status, setting.partition("=")[0] in errors) == (2, True)


def test_model_is_another_name_for_processor(run, tiny, tmp_path):
    path = write_llava(tmp_path, 1)
    found = [run("show", path, flag, tiny[1], "--json")[:2] for flag in ("--model", "--processor")]
    assert found[0] == found[1]
    assert found[0][0] == 0


def test_show_takes_the_length_that_overlong_needs(run, tiny, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "red green " * 40}])
    how = ["show", path, *tiny, "--max-tokens", 50, "--sample", 1, "--json"]
    assert json.loads(run(*how, "--overlong", "divide")[1])["tokens"] <= 50
    assert "only with --overlong" in run(*how)[2]


def test_plan_splits_by_near_images_as_python_does(run, tiny, tmp_path):
    path = write_llava(tmp_path, 12)
    for number in range(6):
        larger = Image.open(tmp_path / f"{number}.jpg").resize((128, 96), Image.Resampling.LANCZOS)
        larger.save(tmp_path / f"{number + 6}.jpg", "PNG")
    flags = ["--max-tokens", 4000, "--eval-size", 6, "--step", 0, "--no-suggest", "--json"]
    planned = json.loads(run("plan", path, *tiny, *flags, "--near-images")[1])["step_samples"]
    data = vlmpack.load(path, processor())
    assert planned == list(data.split(eval_size=6, near_images=True)[0].ids)
    assert planned != json.loads(run("plan", path, *tiny, *flags)[1])["step_samples"]
