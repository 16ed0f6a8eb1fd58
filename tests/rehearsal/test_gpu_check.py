"""The command that settles a GPU, end to end on a CPU at a tiny size."""

import runpy
import subprocess
import sys
from pathlib import Path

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
