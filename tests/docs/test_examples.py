"""Every example in the manual runs, or says why not, and names only what exists."""

import ast
import inspect
import os
import re
from dataclasses import fields, replace
from importlib import import_module
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers
import typer
from support import data, pairs
from support.manual import PAGES, SHELLS, examples, prose
from support.processes import ROOT

import vlmpack
from vlmpack import cli
from vlmpack.data.options import MeasureOptions
from vlmpack.loading.options import LoadOptions, ScheduleOptions
from vlmpack.models import EncodeOptions, registry
from vlmpack.planning import PlanSettings
from vlmpack.sources import ReadOptions

# Blocks under a `<!-- not run: reason -->` line. Prefer making a new example run to raising this.
MOST_NOT_RUN = 5

STAND_INS = {"s3://bucket/": "bucket/", "/data/coco": "images", "4096": "512"}
SHORT_DEMO = ["--samples", "60", "--steps", "1"]
OPTIONS = {
    "load": (MeasureOptions, ReadOptions, EncodeOptions),
    "Loader": (ScheduleOptions, PlanSettings, LoadOptions),
}
# These set up a machine or run for minutes, so their targets, scripts and flags are checked.
OTHER_PROGRAMS = ("make", "pip", "python", "python3", "torchrun", "git", "cd", "source", ".")
EXAMPLES = [example for page in PAGES for example in examples(page)]


def with_stand_ins(example):
    code = example.code
    for real, stand_in in STAND_INS.items():
        code = code.replace(real, stand_in)
    return replace(example, code=code)


def stays_local(text):
    return not re.search(r"://|--ray\b|ray_address", str(text))


def run_shell(example, command_line):
    for variables, words in example.commands():
        if not words or words[0] == "vlmpack":
            assert stays_local((variables, words)), f"{example} needs a server: mark it not run"
        # The tests' cache stays in place of the one that an example names.
        variables.pop("VLMPACK_CACHE", None)
        if words[:1] == ["vlmpack"]:
            with mock.patch.dict(os.environ, variables, VLMPACK_TRACEBACK="1"):
                status, out, err = command_line(*words[1:], *SHORT_DEMO * (words[1] == "demo"))
            assert status == 0, f"{example}: {' '.join(words)}\n{out}{err}"


def skip_without_trl_1(example):
    if "DPOTrainer" in example.code and not pairs.HAS_TRAINER:
        pytest.skip("DPOTrainer needs TRL 1")


@pytest.mark.parametrize("page", PAGES)
def test_a_page_s_examples_run_in_order(page, workplace, command_line, request, monkeypatch):
    monkeypatch.setattr(registry, "_REGISTERED", {})
    runnable = [with_stand_ins(example) for example in examples(page) if not example.excuse]
    has_fragments = "/reference/" in page and any(e.language == "python" for e in runnable)
    names = request.getfixturevalue("script_names") if has_fragments else {}
    names["__name__"] = __name__
    for example in runnable:
        skip_without_trl_1(example)
        if title := re.match(r"# ([\w-]+\.(yaml|py))\n", example.code):
            Path(title[1]).write_text(example.code)
        elif example.language == "python":
            assert stays_local(example.code), f"{example} needs a server: mark it not run"
            exec(example.compiled(), names)
        elif example.language in SHELLS:
            run_shell(example, command_line)


def test_the_manual_s_merge_keeps_a_small_update_of_a_bfloat16_model(workplace):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    load = transformers.AutoModelForImageTextToText.from_pretrained
    data.model().bfloat16().save_pretrained(name)
    model = peft.get_peft_model(load(name), peft.LoraConfig(target_modules=["up_proj"]))
    path, layer = next(each for each in model.model.named_modules() if each[0].endswith("up_proj"))
    layer.lora_B.default.weight.data.fill_(1e-4)
    model.save_pretrained("adapter")
    data.processor().save_pretrained("adapter")

    (merge,) = (each for each in examples("docs/command-line.md") if "merge_and" in each.code)
    exec(merge.compiled(), {})
    change = load("merged").get_submodule(path).weight.float() - layer.weight.float()
    torch.testing.assert_close(change, layer.get_delta_weight("default"), rtol=0, atol=1e-7)


def test_few_examples_are_excused():
    excused = [f"{example}: {example.excuse}" for example in EXAMPLES if example.excuse]
    assert len(excused) <= MOST_NOT_RUN < len(EXAMPLES) / 4, "\n".join(excused)
    assert {e.language for e in EXAMPLES} <= {"python", *SHELLS, "", "text", "yaml", "json", "csv"}


@pytest.mark.parametrize("example", [e for e in EXAMPLES if e.language == "python"], ids=str)
def test_python_examples_use_names_and_arguments_that_exist(example):
    example.compiled()
    skip_without_trl_1(example)
    for node in ast.walk(ast.parse(example.code)):
        match node:
            case ast.ImportFrom(module=module, names=names):
                assert all(hasattr(import_module(module), alias.name) for alias in names)
            case ast.Attribute(value=ast.Name(id="vlmpack"), attr=name):
                assert hasattr(vlmpack, name)
            case ast.Call(func=ast.Attribute(value=ast.Name(id="vlmpack"), attr=name)):
                signature = inspect.signature(getattr(vlmpack, name))
                keywords = {keyword.arg for keyword in node.keywords if keyword.arg}
                signature.bind_partial(*node.args, **dict.fromkeys(keywords))
                if name in OPTIONS:
                    options = {field.name for kind in OPTIONS[name] for field in fields(kind)}
                    assert keywords <= options | set(signature.parameters)


def parse(words):
    """Raises if a `vlmpack` command has a flag or a value that it does not take."""
    if "--help" not in words and "--version" not in words:
        typer.main.get_command(cli.app).commands[words[1]].make_context(words[1], words[2:])


@pytest.mark.parametrize("example", [e for e in EXAMPLES if e.language in SHELLS], ids=str)
def test_shell_examples_use_commands_and_files_that_exist(example):
    for words in (words for _, words in example.commands() if words):
        if words[0] == "vlmpack":
            parse(words)
            continue
        assert words[0] in OTHER_PROGRAMS or example.excuse
        if words[0] == "make":
            targets = re.findall(r"^([\w-]+):(?!=)", (ROOT / "Makefile").read_text(), re.MULTILINE)
            assert set(words[1:]) <= set(targets)
        for extra in re.findall(r"\w+", "".join(re.findall(r"\.(\[.*?\])", " ".join(words)))):
            assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text()
        for place, word in enumerate(words):
            if re.fullmatch(r"(benchmarks|examples|scripts|tests)/.*\.py", word):
                assert (ROOT / word).is_file()
                # Scripts share flags with their neighbours.
                source = "".join(path.read_text() for path in (ROOT / word).parent.glob("*.py"))
                flags = [w.partition("=")[0] for w in words[place:] if w.startswith("--")]
                assert not [flag for flag in flags if f'"{flag}"' not in source]


@pytest.mark.parametrize("command", cli.COMMANDS, ids=lambda command: command.__name__)
def test_the_example_in_each_command_s_help_parses(command):
    parse(command.__doc__.partition("Example:")[2].split())


def test_prose_names_only_what_exists():
    named = {name for page in PAGES for name in re.findall(r"`vlmpack\.(\w+)[`(]", prose(page))}
    modules = {path.stem for path in (ROOT / "src/vlmpack").iterdir()}
    assert named - modules <= {*vlmpack.__all__, "__version__"}
