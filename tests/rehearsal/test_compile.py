"""FlexAttention compiles for each kind of card, forward and backward, within its shared memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")
HERE = Path(__file__).parent
# Every head size on every card, with each rule, length and count of heads somewhere. The two-way
# rule needs the most shared memory, and the kernel for a second length more than a first's.
CASES = [
    [80, "causal", [16], 9, 3, 64, "bfloat16"],
    [80, "two-way", [1000, 32768], 32, 16, 128, "bfloat16"],
    [80, "two-way", [1000, 4000], 8, 4, 256, "bfloat16"],
    [89, "window", [1000, 2000], 9, 3, 64, "float32"],
    [89, "two-way", [1000, 90], 16, 2, 128, "bfloat16"],
    [89, "two-way", [1000, 32768], 8, 4, 256, "bfloat16"],
    [89, "causal", [4000], 8, 1, 512, "bfloat16"],
    [90, "window", [4096], 14, 2, 64, "bfloat16"],
    [90, "two-way", [1000, 60], 32, 8, 128, "bfloat16"],
    [90, "two-way", [1000, 4096], 8, 2, 256, "bfloat16"],
]


@pytest.mark.skipif(
    torch.__version__ < "2.14", reason="the rehearsal follows torch 2.14's compiler"
)
def test_every_kernel_fits_its_card(tmp_path):
    paths = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, HERE / "job_compile.py", json.dumps(CASES)],
        env=os.environ | {"PYTHONPATH": paths, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    for case, line in zip(CASES, done.stdout.splitlines(), strict=True):
        available, forward, backward = json.loads(line)
        assert 0 < forward <= available and 0 < backward <= available, case
