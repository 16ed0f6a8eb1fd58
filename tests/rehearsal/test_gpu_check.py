"""The command that settles a GPU, end to end on a CPU at a tiny size."""

import runpy
import subprocess
import sys
from pathlib import Path

import torch

from vlmpack.models.attention import row_kernels

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu_check.py"


def test_it_prints_the_table(tmp_path):
    command = [sys.executable, SCRIPT, "--device", "cpu", "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("| Qwen3")]
    assert len({tuple(row[:2]) for row in rows}) == 6
    assert all(float(rate) > 0 for row in rows for rate in row[2:4])


def test_it_names_missing_packages():
    missing = runpy.run_path(SCRIPT)["missing"]
    assert missing(["PyYAML>=6", "typing_extensions", "no-such-package>=1"]) == ["no-such-package"]


def test_it_fails_if_a_kernel_fell_back_or_never_ran(monkeypatch):
    monkeypatch.syspath_prepend(benchmarks := SCRIPT.parents[1] / "benchmarks")
    fallen_back = runpy.run_path(benchmarks / "gpu.py")["fallen_back"]
    varlen, handover = (row_kernels.varlen, "cuda"), ("the handover in", torch.nn.Linear)
    assert fallen_back({varlen: True, handover: True}) == []
    assert fallen_back({varlen: False, handover: False}) == [
        "the handover in Linear",
        "varlen cuda",
    ]
    assert fallen_back({}) == ["varlen"]
