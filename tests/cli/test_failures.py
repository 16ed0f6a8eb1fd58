"""Whatever stops a command, the user gets a message and a status, and no traceback."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version

import pytest
from support.data import llava_record, write_jsonl
from support.processes import environment, python

VLMPACK = [sys.executable, "-m", "vlmpack"]
PLAN = ["plan", "--sizes", "sizes.csv", "--max-tokens", "9", "--strategy", "pad", "--no-suggest"]


@pytest.fixture(autouse=True)
def sizes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sizes.csv").write_text("tokens\n5\n7\n")


@pytest.mark.skipif(version("typer").startswith("0.16."), reason="it imports rich itself")
def test_help_lists_whole_summaries_without_importing_rich_s_help():
    done = python("-X", "importtime", "-m", "vlmpack", "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not {"typer.rich_utils", "rich.console", "numpy"} & imported
    assert "what is left out and why." in " ".join(done.stdout.split())


def test_a_folder_as_out_is_refused_before_the_work(command_line, tmp_path):
    (tmp_path / "plan.csv").mkdir()
    status, _, errors = command_line("plan", "absent.json", "--max-tokens", 9, "--out", "plan.csv")
    assert status == 2
    assert "plan.csv is a folder" in errors


def test_an_unforeseen_error_is_not_taken_for_a_finding(command_line, monkeypatch):
    monkeypatch.setattr("vlmpack.sources.sizes_csv.read_sizes", lambda path: {}["tokens"])
    status, _, errors = command_line(*PLAN)
    assert status == 3
    assert "KeyError: 'tokens'" in errors
    assert "VLMPACK_TRACEBACK=1" in errors
    monkeypatch.setenv("VLMPACK_TRACEBACK", "1")
    with pytest.raises(KeyError):
        command_line(*PLAN)


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_closed_pipe_ends_the_command_quietly(form):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = subprocess.run([*VLMPACK, *PLAN, *form], stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


def test_ctrl_c_ends_the_command_quietly(tmp_path):
    (tmp_path / "sizes.csv").unlink()
    os.mkfifo("sizes.csv")
    # A test run in the background inherits an ignored SIGINT.
    program = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from vlmpack.cli import main; main()"
    )
    process = subprocess.Popen([sys.executable, "-c", program, *PLAN], stderr=subprocess.PIPE)
    with open("sizes.csv", "w"):  # returns once the command is reading
        process.send_signal(signal.SIGINT)
    _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (130, b"")


def test_text_that_the_output_cannot_encode_is_escaped(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [llava_record("<image>", image="猫.png")])
    done = python("-m", "vlmpack", "check", "a.jsonl", check=False, PYTHONIOENCODING="ascii")
    assert (done.returncode, done.stderr) == (1, "")
    assert "\\u732b.png" in done.stdout


@pytest.mark.parametrize(("rank", "shown"), [("0", True), ("1", False)])
def test_a_terminal_gets_a_progress_bar_on_rank_0_only(rank, shown):
    program = (
        "from vlmpack.progress import progress\n"
        "with progress('Measuring', 'records') as advance: advance(3)"
    )
    screen, terminal = pty.openpty()
    variables = environment(RANK=rank, TERM="xterm")
    subprocess.run([sys.executable, "-c", program], stderr=terminal, env=variables, check=True)
    os.close(terminal)
    drawn = b""
    with suppress(OSError):  # how Linux reports a terminal that was never written to
        drawn = os.read(screen, 1 << 16)
    os.close(screen)
    assert (b"Measuring" in drawn) == shown


@pytest.mark.parametrize("name", ["processor", "source"])
def test_option_refuses_what_has_a_place_of_its_own(command_line, name):
    status, _, errors = command_line("index", "a.jsonl", "--option", f"{name}=x")
    assert status == 2
    assert f"cannot set the {name}" in errors


def test_option_is_not_overruled_by_what_a_command_adds(command_line, monkeypatch):
    given = {}
    monkeypatch.setattr("vlmpack.data.load.load", lambda *_, **options: given.update(options))
    limits = ["--overlong", "cut", "--max-tokens", 9, "--option", "max_tokens=7"]
    command_line("index", "a.jsonl", *limits, "--option", "ray_address=auto")
    assert (given["max_tokens"], given["ray_address"]) == (7, "auto")
