"""Lightning modules that note what they are given."""

import sys
from types import SimpleNamespace
from unittest.mock import patch

import lightning
import torch
from support import data as tiny
from support.processes import ROOT, TESTS, python
from support.training import check_eval_loss, check_gradients

import vlmpack

with patch.object(sys, "path", [str(ROOT / "examples"), *sys.path]):
    from train_lightning import Finetuning

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def make_trainer(**options):
    return lightning.Trainer(**QUIET | {"enable_checkpointing": "callbacks" in options} | options)


class Noting(lightning.LightningModule):
    """Its weight depends on the order of the batches, and on which of them share a step."""

    def __init__(self, *, asks_for_steps=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.asks_for_steps = asks_for_steps
        self.trained, self.validated = [], []

    def training_step(self, batch, batch_idx):
        self.trained.append((self.current_epoch, batch.epoch, self.global_step, batch.sample_ids))
        return (self.weight - sum(tiny.ids_in([batch]))).square() / 2

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validated += tiny.ids_in([batch])

    def configure_optimizers(self):
        if self.asks_for_steps:
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)

    def ids(self, epoch):
        return [i for _, own, _, rows in self.trained if own == epoch for row in rows for i in row]


class Watched(Finetuning):
    """The example's module, which writes each rank's notes to `folder`."""

    def __init__(self, folder):
        super().__init__(tiny.model().train(), 1e-3)
        self.folder, self.batches, self.gradients = folder, [], None

    def on_train_batch_start(self, batch, _):
        self.batches.append(batch)

    def on_before_optimizer_step(self, _):
        weights = self.model.named_parameters()
        self.gradients = self.gradients or {n: w.grad.clone() for n, w in weights}

    def on_train_end(self):
        notes = {
            "batches": [(b.epoch, b.step, tiny.ids_in([b])) for b in self.batches],
            "gradients": self.gradients,
            "weights": self.model.state_dict(),
            "eval_loss": float(self.trainer.callback_metrics.get("eval_loss", "nan")),
        }
        self.folder.mkdir(exist_ok=True)
        torch.save(notes, self.folder / f"{self.global_rank}.pt")


def check_two_ranks(folder, *more):
    """`more` may name "spawn", for the launcher that pickles the loaders."""
    file = tiny.write_llava(folder, 20, name="data.jsonl")
    python(TESTS / "integrations/job_lightning.py", folder, *more, MASTER_ADDR="127.0.0.1")
    data = vlmpack.load(file, tiny.processor())
    train, val = data.split(0.25)

    def ranks(name):
        return [SimpleNamespace(**torch.load(folder / name / f"{r}.pt")) for r in range(2)]

    def ids(runs, *where):
        batches = [batch for run in runs for batch in run.batches]
        return sorted(i for batch in batches if batch[: len(where)] == where for i in batch[2])

    for name in (*more, "loader", "stream"):
        runs = ranks(name)
        assert ids(runs, 0) == ids(runs, 1) == list((data if name == "stream" else train).ids)
        check_gradients(runs[1].gradients, tiny.model(), data, ids(runs, 0, 0))
        check_eval_loss(runs[1], tiny.model(), val)
    for name in ("loader", "stream"):
        for whole, resumed in zip(ranks(name), ranks(f"{name}-resumed"), strict=True):
            assert resumed.batches == whole.batches[2:]
            torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)
