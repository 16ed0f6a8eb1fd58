"""All that a loader promises still holds with `share_prefix`."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from PIL import ImageOps
from support import sharing
from support.data import dataset, ids_in, image_bytes, llava_record, processor, write_jsonl

import vlmpack
from vlmpack.batch import sample_places
from vlmpack.sources.media import images


@pytest.fixture(scope="module")
def data():
    return vlmpack.load(sharing.questions(14), processor())


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Three files of four pictures, with three questions about each, in a mixed order."""
    folder = tmp_path_factory.mktemp("shards")
    for picture in range(12):
        (folder / f"{picture}.png").write_bytes(image_bytes(picture))
    for shard in range(3):
        lines = [
            llava_record(f"<image>\nQuestion {n}?", "red " * n, f"{4 * shard + n % 4}.png")
            for n in range(1, 13)
        ]
        write_jsonl(folder / f"{shard}.jsonl", lines)
    return str(folder / "*.jsonl")


def loader_for(data, **settings):
    defaults = {"max_tokens": 256, "share_prefix": True, "num_workers": 0}
    return vlmpack.Loader(data, **defaults | settings)


def run(make, state, batches, world_size, **shape):
    loaders = [make(rank=rank, world_size=world_size, **shape) for rank in range(world_size)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    consumed = [list(islice(loader, batches)) for loader in loaders]
    assert len({len(own) for own in consumed}) == 1
    return [batch for own in consumed for batch in own], loaders[0].state_dict()


def tokens_in(batches):
    return sum(row[-1].end for batch in batches for row in batch.segments if row)


def trees_in(batches):
    """The ids in each tree."""
    trees = []
    for batch in batches:
        for ids, row in zip(batch.sample_ids, batch.segments, strict=True):
            roots = [int(places[0]) for places in sample_places(row)]
            pairs = list(zip(ids, roots, strict=True))
            trees += [[i for i, own in pairs if own == root] for root in set(roots)]
    return trees


shapes = st.fixed_dictionaries(
    {name: st.integers(1, 3) for name in ("world_size", "batch_size", "grad_accum")}
)


@settings(derandomize=True, deadline=None, max_examples=15)
@given(
    shape=shapes,
    cap=st.sampled_from([True, 2, 3]),
    max_tokens=st.sampled_from([140, 180, 256]),
    max_images=st.sampled_from([None, 6]),
    strategy=st.sampled_from(["optimal", "greedy", "balanced"]),
)
def test_each_sample_comes_once_and_whole_within_the_budgets(data, shape, cap, **budgets):
    def make(**place):
        return loader_for(data, share_prefix=cap, **budgets | place)

    batches, _ = run(make, None, None, **shape)
    first = make(rank=0, **shape)
    assert len(batches) == len(first) * shape["world_size"]
    assert sorted(ids_in(batches) + [entry.id for entry in first.skipped]) == list(data.ids)
    assert max(map(len, trees_in(batches))) <= (5 if cap is True else cap)
    labels = Counter()
    for batch in batches:
        labels[batch.step] += int((batch["labels"] != -100).sum())
        assert batch["input_ids"].shape[1] <= budgets["max_tokens"]
        for row, (ids, segments) in enumerate(zip(batch.sample_ids, batch.segments, strict=True)):
            for sample_id, places in zip(ids, sample_places(segments), strict=True):
                alone = data.sample(sample_id)
                for name in ("input_ids", "labels", "position_ids"):
                    assert batch[name][row, places].equal(alone[name][0])
    assert labels == {batch.step: batch.num_label_tokens for batch in batches}


@settings(derandomize=True, deadline=None, max_examples=12)
@given(st.lists(st.tuples(shapes, st.integers(0, 2)), min_size=1, max_size=2), shapes)
def test_reshaped_restarts_see_each_sample_once(data, stops, last):
    seen, state = [], None
    for shape, batches in [*stops, (last, None)]:
        consumed, state = run(lambda **place: loader_for(data, **place), state, batches, **shape)
        seen += ids_in(consumed)
    assert sorted(seen) == list(data.ids)


def test_a_state_is_refused_where_sharing_was_changed(data):
    _, state = run(lambda **place: loader_for(data, **place), None, 1, 1)
    for other in (False, 2):
        with pytest.raises(vlmpack.VlmpackError, match="share_prefix"):
            loader_for(data, share_prefix=other).load_state_dict(state)


def test_each_picture_is_decoded_and_transformed_once(data, monkeypatch):
    decoded, transformed, decode = [], [], images.decode_image
    monkeypatch.setattr(images, "decode_image", lambda *a: decoded.append(1) or decode(*a))

    def transform(image, generator):
        transformed.append(1)
        return ImageOps.mirror(image)

    batches = list(loader_for(data, max_tokens=512, transform=transform))
    assert len(decoded) == len(transformed) == len(trees_in(batches)) == 14 < len(data)


def test_where_nothing_is_shared_the_batches_are_the_same():
    data = dataset(20, images=(1, 2))
    for plain, shared in zip(
        *(loader_for(data, share_prefix=on) for on in (False, True)), strict=True
    ):
        assert plain.sample_ids == shared.sample_ids
        torch.testing.assert_close(dict(plain), dict(shared))
        assert type(shared["position_ids"]) is torch.Tensor


def test_a_split_and_a_mixture_keep_their_samples(data):
    train, held_out = data.split(eval_size=7)
    assert sorted(ids_in(loader_for(train))) == list(train.ids)
    assert sorted(ids_in(loader_for(held_out))) == list(held_out.ids)
    mixture = vlmpack.mix([data, dataset(6, seed=1)], repeats=[2.5, 1])
    batches = list(loader_for(mixture))
    assert sorted(ids_in(batches)) == sorted(ids_in(loader_for(mixture, share_prefix=False)))
    assert all(len(set(tree)) == len(tree) for tree in trees_in(batches))


def test_the_loader_and_the_audit_know_where_each_sample_is(data, tmp_path):
    for rank in range(2):
        loader = loader_for(data, rank=rank, world_size=2)
        with vlmpack.Recorder(tmp_path, rank, 2) as recorder:
            for batch in recorder.watch(loader):
                for sample_id in ids_in([batch]):
                    assert [(at.step, at.rank) for at in loader.locate(sample_id)] == [
                        (batch.step, rank)
                    ]
                    assert sample_id in loader.samples_in_step(batch.step)
    audit = vlmpack.audit_logs(tmp_path)
    assert (audit.faults, audit.training[0].times_seen) == ([], {1: len(data)})


def test_a_local_plan_shares_within_each_shard(shards):
    data = vlmpack.load(shards, processor())
    local = {"shard_window": 1, "ranks_per_node": 1, "max_tokens": 512}
    batches, _ = run(lambda **place: loader_for(data, **local | place), None, None, 2)
    assert sorted(ids_in(batches)) == list(data.ids)
    assert Counter(map(len, trees_in(batches))) == {3: 12}


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_stream_shares_within_a_window_and_resumes(shards, world_size):
    def make(share_prefix=True, **place):
        more = {"window": 24, "share_prefix": share_prefix, "num_workers": 0}
        return vlmpack.stream(shards, processor(), 256, **more | place)

    whole, _ = run(make, None, None, world_size)
    plain, _ = run(make, None, None, world_size, share_prefix=False)
    assert sorted(ids_in(whole)) == sorted(ids_in(plain))
    assert tokens_in(whole) < 0.85 * tokens_in(plain)
    before, state = run(make, None, 2, world_size)
    after, _ = run(make, state, None, world_size)
    assert sorted(ids_in(before + after)) == sorted(ids_in(whole))
    assert sum(b.num_label_tokens for b in whole) == sum(b.num_label_tokens for b in plain)


def test_a_bad_picture_costs_only_the_samples_that_show_it(shards, monkeypatch):
    data, decode = vlmpack.load(shards, processor()), images.decode_image

    def failing(image, *more):
        if image.name.endswith("5.png"):
            raise vlmpack.BadRecordError("corrupt image", "on purpose")
        return decode(image, *more)

    monkeypatch.setattr(images, "decode_image", failing)
    batches = list(loader_for(data, on_error="skip"))
    skipped = [entry.id for batch in batches for entry in batch.skipped]
    assert sorted(skipped) == [12, 16, 20]
    assert sorted(ids_in(batches) + skipped) == list(data.ids)


def test_balance_goes_by_the_shared_cost(data):
    batches, _ = run(lambda **place: loader_for(data, max_tokens=200, **place), None, None, 2)
    loads = np.array([tokens_in([batch]) for batch in batches]).reshape(2, -1)
    assert loads.sum() > 0.85 * 2 * loads.max(axis=0).sum()


def test_rows_are_padded_to_a_multiple(data):
    widths = {batch["input_ids"].shape[1] for batch in loader_for(data, pad_to_multiple_of=32)}
    assert all(width % 32 == 0 for width in widths)
    assert any(batch["input_ids"].shape[1] % 32 for batch in loader_for(data))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"share_prefix": 0}, "share_prefix"),
        ({"share_prefix": "yes"}, "share_prefix"),
        ({"strategy": "pad"}, "leave out one of the two"),
        ({"pad_to_multiple_of": 100}, "such as 300"),
        ({"logits": "some"}, "logits must be one of"),
    ],
)
def test_mistaken_settings_are_refused(data, settings, words):
    with pytest.raises(vlmpack.SettingsError, match=words):
        loader_for(data, **settings)
