"""The helper process under a trainer, and at the end of a process."""

import multiprocessing
import os
import signal
import time

import psutil
import pytest
import torch
from support.data import dataset, model
from support.helper import moved
from support.recipes import trainer_of, with_images

import vlmpack
from vlmpack.loading.helper import offload


@pytest.fixture(autouse=True)
def spare_core(monkeypatch):
    monkeypatch.setattr(offload, "cores_per_rank", lambda: 2)


def test_trls_data_and_a_frozen_towers_features_go_through_it(tmp_path, cache):
    trainer = trainer_of(vlmpack, "SFT", "idefics3", tmp_path, with_images("completion", 12))
    frozen = model()
    for part in (frozen.model.vision_model, frozen.model.connector):
        part.requires_grad_(False)
    keeping = vlmpack.Loader(dataset(12), 600, model=frozen, vision_cache=True)

    def losses(loader, own):
        loader.rewind(0)
        return torch.stack([own(**batch.to("cpu")).logits.sum() for batch in loader])

    for loader, own in ((trainer.train_loader, trainer.model), (keeping, frozen)):
        expected = losses(loader, own.eval())
        torch.testing.assert_close(losses(moved(loader), own), expected)
        assert loader.stats().helper_batches == len(loader) and not loader._offload._has_failed


def test_a_daemonic_process_gets_one_that_ends_when_it_is_killed():
    context, data = multiprocessing.get_context("fork"), dataset(8)
    ours, theirs = context.Pipe()

    def child():
        loader = moved(vlmpack.Loader(data, 600))
        theirs.send(loader._offload.session.helper.process.pid)
        time.sleep(600)

    process = context.Process(target=child, daemon=True)
    process.start()
    theirs.close()
    helper = psutil.Process(ours.recv())
    os.kill(process.pid, signal.SIGKILL)
    process.join()
    for _ in range(600):
        try:
            if helper.status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.1)
    pytest.fail("the helper has outlived its parent")
