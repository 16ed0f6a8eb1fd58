import copy
import json
from itertools import islice

import pytest
from hypothesis import given, settings, strategies as st
from support.data import dataset, ids_in, processor, records

import vlmpack
from vlmpack.loading.indexed import loader as loader_module


@pytest.fixture(scope="module")
def data():
    return dataset(40)


def loader_for(data, state=None, **settings):
    loader = vlmpack.Loader(data, **{"max_tokens": 400, "max_images": 12} | settings)
    if state is not None:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def run(data, state, batches, *, world_size, **shape):
    """Let every rank consume so many batches. Returns them all, and the state they agree on."""
    loaders = [
        loader_for(data, state, rank=rank, world_size=world_size, num_workers=0, **shape)
        for rank in range(world_size)
    ]
    consumed = [list(islice(loader, batches)) for loader in loaders]
    assert len({len(own) for own in consumed}) == 1
    assert all(loader.state_dict() == loaders[0].state_dict() for loader in loaders)
    return [batch for own in consumed for batch in own], loaders[0].state_dict()


def test_resuming_at_every_batch_gives_the_rest_and_decodes_only_that(data, monkeypatch):
    first = loader_for(data, grad_accum=2, num_workers=3)
    first.set_epoch(2)
    states, batches = [first.state_dict()], []
    for batch in first:
        batches.append(batch)
        states.append(first.state_dict())
    first.set_epoch(3)
    next_epoch = ids_in(first)

    read = []
    original = loader_module.read_undecoded
    monkeypatch.setattr(
        loader_module, "read_undecoded", lambda *a, **k: read.append(a[1]) or original(*a, **k)
    )
    for done, state in enumerate(states):
        assert len(json.dumps(state)) < 1024
        read.clear()
        resumed = loader_for(data, state, grad_accum=2, num_workers=done % 3)
        resumed.set_epoch(resumed.epoch)
        assert (len(resumed), resumed.remaining) == (len(batches), len(batches) - done)
        for batch, expected in zip(resumed, batches[done:], strict=True):
            assert (batch.epoch, batch.step, batch.index) == (2, expected.step, expected.index)
            assert batch.sample_ids == expected.sample_ids
            assert batch["pixel_values"].equal(expected["pixel_values"])
        assert sorted(read) == sorted(ids_in(batches[done:]))
        resumed.set_epoch(3)
        assert ids_in(resumed) == next_epoch


def test_another_world_size_with_the_same_rows_a_step_takes_the_same_steps(data):
    def by_step(batches):
        return sorted((batch.step, row) for batch in batches for row in batch.sample_ids)

    whole, _ = run(data, None, None, world_size=4)
    before, state = run(data, None, 2, world_size=4)
    after, _ = run(data, state, None, world_size=1, batch_size=2, grad_accum=2)
    assert by_step(before + after) == by_step(whole)


shapes = st.fixed_dictionaries(
    {name: st.integers(1, 3) for name in ("world_size", "batch_size", "grad_accum")}
)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(
    st.lists(st.tuples(shapes, st.integers(0, 3)), min_size=1, max_size=3),
    shapes,
    st.sampled_from(["optimal", "greedy", "pad"]),
)
def test_any_series_of_reshaped_restarts_sees_each_sample_once(data, stops, last, strategy):
    seen, state = [], None
    for shape, batches in [*stops, (last, None)]:
        consumed, state = run(data, state, batches, strategy=strategy, **shape)
        seen += ids_in(consumed)
        assert len(json.dumps(state)) < 1024
    assert sorted(seen) == list(data.ids)


def test_the_epoch_after_a_replanned_one_is_whole(data):
    _, state = run(data, None, 3, world_size=2)
    resumed = loader_for(data, state, batch_size=3)
    assert next(iter(resumed)).step == 3
    assert len(ids_in(resumed)) < len(data)
    assert len(resumed) == resumed.remaining == sum(1 for _ in resumed)
    resumed.set_epoch(1)
    assert sorted(ids_in(resumed)) == list(data.ids)


def test_a_replanned_rest_without_images_still_has_room_for_the_dummy():
    data = vlmpack.load(records(1, images=(1,)) + records(30, images=(0,)), processor())
    in_order = {"strategy": "greedy", "shuffle": False, "max_tokens": 150}
    before, state = run(data, None, 1, world_size=1, **in_order)
    after, _ = run(data, state, None, world_size=2, **in_order)
    assert 0 in ids_in(before)
    assert sorted(ids_in(before + after)) == list(data.ids)
    assert all("pixel_values" in batch for batch in after)


def test_a_mixture_resumes_with_its_repeats(data):
    mixture = vlmpack.mix([data, dataset(10, seed=1)], repeats=[0.5, 2.5])
    whole, _ = run(mixture, None, None, world_size=1)
    before, state = run(mixture, None, 2, world_size=3)
    after, _ = run(mixture, state, None, world_size=2)
    assert sorted(ids_in(before + after)) == sorted(ids_in(whole))


def test_a_state_saved_just_after_replanning_still_checks_the_plan(data):
    _, state = run(data, None, 2, world_size=1)
    state = loader_for(data, state, batch_size=3).state_dict()
    with pytest.raises(vlmpack.ResumeError, match="the plan is not"):
        loader_for(data, state | {"plan": "other"}, batch_size=3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, r"differ in seed \(0 against 1\)\."),
        ({"max_tokens": 500}, r"max_tokens \(400 against 500\)"),
        ({"max_images": None}, r"max_images \(12 against None\)"),
        ({"strategy": "ffd"}, "strategy"),
    ],
)
def test_changed_settings_are_refused_by_name(data, change, message):
    with pytest.raises(vlmpack.ResumeError, match=message):
        loader_for(data, loader_for(data).state_dict(), **change)


def test_changed_data_is_refused_by_name(data):
    state = loader_for(data).state_dict()
    edited = records(40)
    edited[3]["texts"][0]["user"] = "Question 0 4?"
    other = copy.deepcopy(processor())
    other.chat_template = other.chat_template.replace("capitalize", "upper")
    for changed, name in [
        (vlmpack.load(edited, processor()), "data"),
        (data.split(eval_size=4)[0], "split"),
        (vlmpack.load(records(40), other), "chat template"),
    ]:
        with pytest.raises(vlmpack.ResumeError, match=f"differ in {name}"):
            loader_for(changed, state)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"version": 99}, "version 99"),
        ({"identity": None}, "not a vlmpack state"),
        ({"stretches": []}, "damaged"),
        ({"stretches": [[1, 1, 1, 999]]}, "batch 999"),
        ({"plan": "0123456789"}, "the plan is not"),
    ],
)
def test_a_state_that_cannot_be_trusted_is_refused(data, damage, message):
    _, state = run(data, None, 2, world_size=1)
    with pytest.raises(vlmpack.ResumeError, match=message):
        loader_for(data, state | damage)
