"""An option is declared once, and its keyword, flag, recipe key and reference follow."""

import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import pairs
from support.processes import ROOT

from vlmpack.errors import SettingsError
from vlmpack.loading.options import LoadOptions
from vlmpack.options import about, as_flags, declarations, how_to_set
from vlmpack.planning import CostWeights, PlanSettings
from vlmpack.sources import ReadOptions

REFERENCE = ROOT / "scripts/reference.py"
DECLARATION = '    patience: Count = option(3, "The tries at a record.")\n'
WAYS_IN = """
import contextlib, json, runpy, sys
import vlmpack, vlmpack.cli, vlmpack.data.load

processor, reference = sys.argv[1:]
seen = {}

def use(source, options):
    seen[way] = options.patience
    seen.setdefault("keys", []).append(options.key())
    raise vlmpack.DataError("enough")

def command(*words):
    sys.argv = ["vlmpack", "index", "a.jsonl", "--processor", processor, *words]
    vlmpack.cli.main()

vlmpack.data.load.open_source = use
for way, call in {
    "default": lambda: vlmpack.load("a.jsonl", processor),
    "keyword": lambda: vlmpack.load("a.jsonl", processor, patience=4),
    "flag": lambda: command("--patience", "5"),
    "recipe": lambda: vlmpack.load("mix.yaml", processor),
}.items():
    with contextlib.suppress(vlmpack.DataError, SystemExit):
        call()
try:
    vlmpack.stream([], processor, 64, patience=0)
except vlmpack.SettingsError as error:
    seen["error"] = str(error)
seen["reference"] = "\\n".join(runpy.run_path(reference)["option_lines"]())
with contextlib.suppress(SystemExit):
    command("--help")
print(json.dumps(seen))
"""


def test_one_new_line_gives_a_keyword_a_flag_a_recipe_key_and_a_reference(tmp_path):
    shutil.copytree(ROOT / "src/vlmpack", tmp_path / "vlmpack")
    with open(tmp_path / "vlmpack/sources/limits.py", "a") as declarations:
        declarations.write(DECLARATION)
    (tmp_path / "a.jsonl").write_text("{}\n")
    (tmp_path / "mix.yaml").write_text("sources: [{path: a.jsonl, patience: 6}]\n")
    processor = ROOT / "tests/package/stored/inputs/processor"
    printed = subprocess.run(
        [sys.executable, "-c", WAYS_IN, processor, REFERENCE],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path), "COLUMNS": "200"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
    *help_lines, result = printed.splitlines()
    seen = json.loads(result)
    assert [seen[way] for way in ("default", "keyword", "flag", "recipe")] == [3, 4, 5, 6]
    assert len(set(seen["keys"])) == 4  # so the cache cannot serve another value's samples
    assert seen["error"].startswith("patience must be 1 or more, not 0.")
    assert "| `patience` | 3 | The tries at a record. |" in seen["reference"]
    assert any("--patience" in line and "The tries at a record." in line for line in help_lines)


@pytest.mark.skipif(not pairs.HAS_TRAINER, reason="DPOTrainer needs TRL 1")
def test_the_reference_is_up_to_date():
    script = runpy.run_path(str(REFERENCE))
    for name, text in script["pages"]().items():
        assert (script["FOLDER"] / name).read_text() == text, "Run `make reference`."
    groups = [group for *_, groups in script["SECTIONS"] for group in groups]
    assert not [field.name for _, field in declarations(*groups) if not about(field).text]


@pytest.mark.parametrize(
    "options",
    [
        {"columns": {"images": ["left", "right"], "question": "1"}},
        {"roles": {"a=b": "user"}, "system": "It's $5; be brief."},
        {"markers": ["<img>{path}</img>", "-x"], "tiling": False, "allow_urls": True},
        {"min_rating": {"relevance": 3}, "max_depth": 200},
        {"min_rating": 2.5, "delimiter": "\t", "storage_options": {"anon": True}},
    ],
    ids=str,
)
def test_what_an_error_offers_can_be_pasted(options, command_line, monkeypatch):
    given = {}
    monkeypatch.setattr("vlmpack.data.load.load", lambda *_, **found: given.update(found))
    command_line("show", "a.jsonl", *shlex.split(as_flags(options)))
    keywords = how_to_set(options).partition("  or  ")[0]
    assert given == eval(f"dict({keywords})") == options


@pytest.mark.parametrize(
    ("group", "given", "message"),
    [
        (ReadOptions, {"max_depth": True}, "max_depth must be a whole number, not True"),
        (ReadOptions, {"tiling": "false"}, "tiling must be true or false, not 'false'"),
        (ReadOptions, {"loss_weight": -1}, "loss_weight must be above 0, not -1"),
        (ReadOptions, {"min_rating": "3"}, "min_rating must be a number or a mapping, not '3'"),
        (ReadOptions, {"markers": [7]}, "Each entry of markers must be text in quotes, not 7"),
        (LoadOptions, {"padding": "x"}, "padding must be one of 'max_tokens', 'longest' or 'none'"),
        (LoadOptions, {"transform": "flip"}, "transform must be a function, not 'flip'"),
        (PlanSettings, {"max_tokens": 9, "cost_weights": {"image": 1}}, "Did you mean 'images'"),
    ],
)
def test_an_error_names_the_option_the_value_and_what_is_wanted(group, given, message):
    with pytest.raises(SettingsError, match=message):
        group(**given)


def test_an_error_never_shows_a_secret():
    for given in ({"token": b"hush"}, {"storage_options": "key=hush"}):
        with pytest.raises(SettingsError) as raised:
            ReadOptions(**given)
        assert "hush" not in str(raised.value) and raised.value.__suppress_context__


def test_values_become_plain_and_whole_numbers_stay_whole():
    settings = PlanSettings(max_tokens=np.int64(9), shuffle=0, cost_weights={"images": 2})
    given = {"max_tokens": 9, "shuffle": False, "cost_weights": CostWeights(images=2)}
    assert repr(settings.given()) == repr(given)
    facts = ReadOptions(loss_weight=2, fps=2).facts()  # as a stream's state holds them
    assert facts == {"loss_weight option": "2", "fps option": "2.0"}
