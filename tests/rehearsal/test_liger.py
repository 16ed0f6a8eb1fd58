"""Liger's kernels give the gradients of the samples alone, or are refused."""

import json
from pathlib import Path

import pytest
from support.processes import python
from support.training import OFFLINE

pytest.importorskip("liger_kernel")


def test_ligers_kernels_are_exact_on_packed_and_shared_batches(tmp_path):
    job = Path(__file__).with_name("job_liger.py")
    done = python(job, tmp_path, TRITON_INTERPRET="1", **OFFLINE)
    failures, launched = json.loads(done.stdout.splitlines()[-1])
    assert not failures, "\n".join(map("\n".join, failures.items()))
    for kernel in ("cross_entropy", "rms_norm_backward", "swiglu_backward", "rope"):
        assert any(kernel in name for name in launched), launched
