from dataclasses import dataclass, field
from pathlib import Path

import datasets
import pytest
import torch
from support import data as tiny
from support.processes import torchrun
from support.training import MAX_TOKENS, OFFLINE, make_trainer, run_trainer

import vlmpack

JOBS = Path(__file__).with_name("jobs.py")


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


@dataclass
class Workshop:
    """A saved model and a data file, and the results of the jobs that ran on them."""

    folder: Path
    errors: dict = field(default_factory=dict)

    def __post_init__(self):
        tiny.model().save_pretrained(self.folder / "model")
        tiny.processor().save_pretrained(self.folder / "model")
        file = self.folder / "data.parquet"
        datasets.Dataset.from_list(tiny.records(32, images=(0, 0, 1))).to_parquet(file)
        self.data = vlmpack.load(file, self.folder / "model")  # as the examples do
        self.train, self.val = self.data.split(0.25)
        tiny.write_llava(self.folder, 6, name="fragile.jsonl")
        self.fragile = vlmpack.load(self.folder / "fragile.jsonl", tiny.processor())
        (self.folder / "4.jpg").write_bytes(b"no longer an image")

    def launch(self, job, processes):
        # The last scenario of `two_ranks` breaks the job on purpose, after saving its results.
        done = torchrun(processes, JOBS, job, self.folder, check=False, **OFFLINE)
        files = [self.folder / f"{job}-{rank}.pt" for rank in range(processes)]
        assert all(file.exists() for file in files), done.stderr[-8000:]
        self.errors[job] = done.stderr
        ranks = [torch.load(file, weights_only=False) for file in files]
        return {name: [results[name] for results in ranks] for name in ranks[0]}


@pytest.fixture(scope="session")
def workshop(tmp_path_factory):
    return Workshop(tmp_path_factory.mktemp("workshop"))


@pytest.fixture(scope="session")
def two_ranks(workshop):
    return workshop.launch("two_ranks", 2)


@pytest.fixture(scope="session")
def one_rank(workshop, two_ranks):
    """Runs that resume from the checkpoints of `two_ranks`."""
    return workshop.launch("one_rank", 1)


@pytest.fixture(scope="session")
def data():
    return tiny.dataset(12, images=(0, 0, 1))


@pytest.fixture
def given(data):
    return {"train_dataset": data, "max_tokens": MAX_TOKENS, "processing_class": tiny.processor()}


@pytest.fixture
def train(tmp_path, given):
    def train(kind="trainer", arguments=None, *, model=None, **keywords):
        keywords = {k: v for k, v in (given | keywords).items() if v is not None}
        return run_trainer(kind, model or tiny.model(), tmp_path, arguments=arguments, **keywords)

    return train


@pytest.fixture
def make(tmp_path, given):
    def make(kind="trainer", arguments=None, *, model=None, **keywords):
        keywords = {k: v for k, v in (given | keywords).items() if v is not None}
        return make_trainer(kind, model or tiny.model(), tmp_path, arguments, **keywords)

    return make


@pytest.fixture(scope="session")
def mixture():
    sources = {"a": tiny.dataset(12, images=(0, 0, 2)), "b": tiny.dataset(1, seed=1)}
    return vlmpack.mix(sources, repeats={"a": 0.25, "b": 1})
