"""States that a release saved mid-epoch resume to the batches that the release gave.

Never rewrite a file under stored/. With a release's source on the path, this adds those it lacks:

    PYTHONPATH=tests python tests/package/test_stored_states.py
"""

import json
from functools import partial
from itertools import islice
from pathlib import Path

import pytest
import torch
import xxhash

import vlmpack

STORED = Path(__file__).with_name("stored")
INPUTS = STORED / "inputs"
RELEASES = sorted(folder.name for folder in STORED.glob("[0-9]*"))
BEFORE_SAVING = 3

pytestmark = pytest.mark.filterwarnings("ignore::vlmpack.VlmpackWarning")


def load(name, processor="processor", **options):
    return vlmpack.load(INPUTS / name, INPUTS / processor, image_root=INPUTS, **options)


def local_plan(**ranks):
    return vlmpack.Loader(load("shards"), 400, shard_window=2, ranks_per_node=2, seed=3, **ranks)


def mixture(**amounts):
    return vlmpack.mix({"one": load("train.jsonl"), "many": load("shards")}, **amounts)


def weighted_mixture(**ranks):
    return vlmpack.Loader(mixture(weights=[3, 1], by="tokens"), 400, seed=3, **ranks)


def repeated_mixture(**ranks):
    train, _ = mixture(repeats=[2, 0.5]).split(eval_fraction=0.1)
    return vlmpack.Loader(train, 400, seed=3, **ranks)


def split(side, **ranks):
    return vlmpack.Loader(load("shards").split(eval_fraction=0.4, seed=7)[side], 400, **ranks)


def several_ranks(**ranks):
    return vlmpack.Loader(load("shards"), 400, max_images=12, batch_size=2, grad_accum=2, **ranks)


def divided(**ranks):
    return vlmpack.Loader(load("shards", overlong="divide", max_tokens=120), 400, **ranks)


def qwen(**ranks):
    return vlmpack.Loader(load("shards", "qwen"), 400, batch_size=2, seed=3, **ranks)


def stream(name, processor="processor", **options):
    return vlmpack.stream(
        INPUTS / name, INPUTS / processor, 400, image_root=INPUTS, seed=3, **options
    )


# How each loader is made, and on how many ranks.
CASES = {
    "local-plan": (local_plan, 4),
    "weighted-mixture": (weighted_mixture, 2),
    "repeated-mixture": (repeated_mixture, 1),
    "split-train": (partial(split, 0), 1),
    "split-eval": (partial(split, 1), 1),
    "several-ranks": (several_ranks, 3),
    "divided": (divided, 1),
    "qwen": (qwen, 2),
    "stream-shards": (partial(stream, "shards", window=2, grad_accum=2), 2),
    "stream-parquet": (partial(stream, "rows.parquet", window=16, eval_fraction=0.2), 3),
    "stream-row-groups": (partial(stream, "rows.parquet", window=16, batch_size=2), 1),
    "stream-qwen": (partial(stream, "shards", "qwen", window=16), 2),
}


def described(batch):
    """Pixels count by shape alone, as their rounding depends on the processor and its libraries."""
    arguments = {
        name: (value.shape if value.is_floating_point() else value.tolist())
        if torch.is_tensor(value)
        else value
        for name, value in batch.items()
    }
    return {
        "ids": batch.sample_ids,
        "place": [batch.epoch, batch.step, batch.index, batch.ends_step],
        "label tokens": batch.num_label_tokens,
        "arguments": xxhash.xxh3_64_hexdigest(json.dumps(arguments, sort_keys=True).encode()),
    }


def loaders(case, world_size=None):
    make, ranks = CASES[case]
    ranks = world_size or ranks
    return [make(rank=rank, world_size=ranks, num_workers=0) for rank in range(ranks)]


def saved(release, case):
    return json.loads((STORED / release / "states" / f"{case}.json").read_text())


def resumed(state, loaders):
    for loader in loaders:
        loader.load_state_dict(state)
    return [[described(batch) for batch in loader] for loader in loaders]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_state_resumes_with_the_same_batches_on_every_rank(release, case):
    stored = saved(release, case)
    assert all(stored["rest"])
    assert resumed(stored["state"], loaders(case)) == stored["rest"]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("release", RELEASES)
def test_a_restored_state_is_saved_with_all_that_it_held(release, case):
    state, loader = saved(release, case)["state"], loaders(case)[-1]
    loader.load_state_dict(state)
    assert json.loads(json.dumps(loader.state_dict())).items() >= state.items()


@pytest.mark.parametrize("release", RELEASES)
def test_a_state_saved_after_a_change_of_world_size_resumes(release):
    stored = saved(release, "resized")
    assert len(stored["state"]["stretches"]) == 2
    assert resumed(stored["state"], loaders("several-ranks", 2)) == stored["rest"]


def store(path, loaders, batches):
    passes = [iter(loader) for loader in loaders]
    for running in passes:
        list(islice(running, batches))
    state = loaders[0].state_dict()
    rest = [[described(batch) for batch in running] for running in passes]
    if not path.exists():
        path.write_text(json.dumps({"state": state, "rest": rest}) + "\n")


if __name__ == "__main__":
    folder = STORED / vlmpack.__version__ / "states"
    folder.mkdir(exist_ok=True)
    for case in CASES:
        for loader in (group := loaders(case)):
            loader.set_epoch(1)
        store(folder / f"{case}.json", group, 23 if case == "stream-shards" else BEFORE_SAVING)
    for loader in (group := loaders("several-ranks", 2)):
        loader.load_state_dict(saved(vlmpack.__version__, "several-ranks")["state"])
    store(folder / "resized.json", group, 1)
