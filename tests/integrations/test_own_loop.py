"""The manual's loop gives two ranks the gradients of each step's samples alone."""

from pathlib import Path

import torch
from support import data as tiny
from support.processes import torchrun
from support.training import check_gradients

SAMPLES = 44  # more than one step of two rows


def test_each_step_is_exact_and_each_epoch_whole_under_ddp_and_fsdp(tmp_path):
    torchrun(2, Path(__file__).with_name("job_own_loop.py"), tmp_path / "steps.pt", SAMPLES)
    data, results = tiny.dataset(SAMPLES), torch.load(tmp_path / "steps.pt")
    assert results.keys() == {"ddp", "fsdp"}
    for steps in results.values():
        epochs = [[ids for epoch, ids, _ in steps if epoch == number] for number in range(3)]
        assert all(sorted(i for ids in each for i in ids) == list(data.ids) for each in epochs)
        assert len(epochs[0]) > 1 and epochs[0] != epochs[1]
        for _, ids, gradients in steps[: len(epochs[0])]:
            check_gradients(gradients, tiny.model(), data, ids)
