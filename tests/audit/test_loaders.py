"""A watched Loader or stream tells the audit what each epoch should hold, and where it resumed."""

from functools import cache
from itertools import islice

import pytest
from support.audit import faults, kill, kinds, only
from support.data import dataset, ids_in, llava_record, processor, records, write_llava

import vlmpack

pytestmark = pytest.mark.filterwarnings("ignore::vlmpack.VlmpackWarning")
SETTINGS = {"max_tokens": 200, "strategy": "ffd", "num_workers": 0}


@cache
def sides():
    return dataset(70, images=(0,)).split(eval_size=10)


def loader(data=None, rank=0, world_size=1, **more):
    data = sides()[0] if data is None else data
    return vlmpack.Loader(data, rank=rank, world_size=world_size, **SETTINGS | more)


def stream(rank=0, world_size=1, **more):
    source = [*records(40, images=(0,)), {"images": [], "texts": []}]
    more = {"on_error": "skip"} | more
    return vlmpack.stream(source, processor(), rank=rank, world_size=world_size, **SETTINGS | more)


def job(folder, world_size=2, *, make=loader, state=None, told=None, stop=None, epochs=2, **more):
    """Run each rank, killing it after `stop` batches. Returns the state after each batch."""
    for rank in range(world_size):
        batches = make(rank=rank, world_size=world_size, **more)
        recorder = vlmpack.Recorder(folder, rank, world_size)
        if state:
            batches.load_state_dict(state)
        if told is not None:
            recorder.resume(told)

        def all_epochs(batches=batches, recorder=recorder):
            for epoch in range(batches.epoch, epochs):
                batches.set_epoch(epoch)
                yield from recorder.watch(batches)

        states = [batches.state_dict() for _ in islice(all_epochs(), stop)]
        recorder.close() if stop is None else kill(recorder)
    return states


def test_a_sample_never_seen_has_its_reason(tmp_path):
    path = write_llava(tmp_path, 30)
    good = vlmpack.load(path, processor())
    odd = [llava_record("<image>", image="absent.jpg"), llava_record("Long?", "red " * 900)]
    others = vlmpack.load([*odd, llava_record("Short?")], processor(), on_error="skip")
    data = vlmpack.mix([good, others])
    train = data.select(set(data.ids) - {0, 1, 2})
    (tmp_path / "5.jpg").write_bytes(b"no longer an image")
    job(tmp_path / "logs", data=train, on_error="skip", overlong="skip", max_tokens=400)
    audit = vlmpack.audit_logs(tmp_path / "logs")
    assert audit.faults == []
    assert only(audit.notes[:1], "skipped").examples == (5,)
    assert audit.training[0].times_seen == {0: 6, 2: 27}
    assert audit.training[0].never_seen == {
        "skipped while loading": 1,
        "over budget": 1,
        "bad record": 1,
        "held out": 3,
    }


def test_a_mixtures_repeats_are_sound_but_one_more_is_not(tmp_path):
    parts = {"a": dataset(6, images=(0,)), "b": dataset(40, seed=1, images=(0,))}
    mixture = vlmpack.mix(parts, repeats={"a": 3, "b": 0.25})
    job(tmp_path / "sound", data=mixture)
    audit = vlmpack.audit_logs(tmp_path / "sound")
    assert audit.ok and audit.training[0].times_seen == {0: 20, 1: 20, 6: 6}
    assert audit.training[0].never_seen == {"not drawn by the mixture": 20}

    with vlmpack.Recorder(tmp_path / "faulty") as recorder:
        for batch in recorder.watch(loader(mixture)):
            if batch.index == 0:
                recorder.record([0], step=batch.step)
    faulty = vlmpack.audit_logs(tmp_path / "faulty")
    assert only(faulty.faults, "repeated").examples == (0,)
    assert audit and not faulty


def test_a_loader_that_is_sharded_again_loses_samples(tmp_path):
    batches = loader()
    with vlmpack.Recorder(tmp_path) as recorder:
        every = iter(batches)
        recorder.begin(batches)
        for batch in islice(every, 0, None, 2):
            recorder.record(batch)
    assert faults(tmp_path) == {"gap"}
    assert faults(tmp_path, finished=True) == {"gap", "lost"}


def test_ranks_with_different_seeds_are_caught(tmp_path):
    job(tmp_path, make=lambda rank, world_size: loader(None, rank, world_size, seed=rank))
    assert {"lost", "repeated"} <= faults(tmp_path)


def test_ranks_with_different_splits_are_caught(tmp_path):
    def make(rank, world_size):
        return loader(sides()[0].split(eval_size=9, seed=rank)[0], rank, world_size)

    job(tmp_path, make=make)
    assert {"ranks disagree", "unexpected"} <= faults(tmp_path)


def test_an_epoch_that_is_chosen_twice_is_named(tmp_path):
    with vlmpack.Recorder(tmp_path) as recorder:
        for batches in [loader()] * 2:
            batches.set_epoch(0)
            list(recorder.watch(batches))
    assert "more than once" in only(vlmpack.audit_logs(tmp_path).faults, "repeated").message


def test_only_consumed_batches_are_logged_and_the_rest_is_not_lost(tmp_path):
    with vlmpack.Recorder(tmp_path) as recorder:
        seen = ids_in(islice(recorder.watch(loader(num_workers=2)), 3))
    audit = vlmpack.audit_logs(tmp_path)
    assert audit.ok and audit.training[0].seen == len(seen)
    assert audit.training[0].never_seen == {"not reached yet": 60 - len(seen), "held out": 10}


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize(("world_size", "grad_accum"), [(2, 2), (4, 1), (1, 4), (3, 1)])
def test_a_resume_from_any_batch_counts_once(tmp_path, world_size, grad_accum, declared):
    per_epoch = len(loader(world_size=2, grad_accum=2))
    for saved in range(1, per_epoch + 2):
        folder = tmp_path / str(saved)
        state = job(folder, stop=saved + 3, grad_accum=2)[saved - 1]
        told = saved // 2 if declared else None
        job(folder, world_size, state=state, told=told, grad_accum=grad_accum)
        audit = vlmpack.audit_logs(folder)
        assert audit.faults == [], saved
        (training,) = audit.training
        assert training.times_seen == {0: 10, 2: 60} and "rolled back" in kinds(audit.notes)
        by_step = [i for step in range(training.steps) for i in audit.samples_in_step(step + 1)]
        assert sorted(by_step) == sorted([*sides()[0].ids] * 2)
        assert training.steps == sum(epoch.steps for epoch in training.epochs)


def test_resumes_on_one_shape_after_another_count_once(tmp_path):
    state = job(tmp_path, stop=4, grad_accum=2)[0]
    state = job(tmp_path, 3, state=state, stop=2)[0]
    state = job(tmp_path, 1, state=state, stop=4, grad_accum=2)[2]
    job(tmp_path, 2, state=state)
    audit = vlmpack.audit_logs(tmp_path)
    assert audit.ok and audit.training[0].times_seen == {0: 10, 2: 60}
    assert audit.training[0].world_sizes == [2, 3, 1, 2]


def test_a_start_that_dies_before_its_first_batch_changes_nothing(tmp_path):
    state = job(tmp_path, stop=3)[-1]
    with vlmpack.Recorder(tmp_path, 0, 2) as recorder:
        recorder.begin(loader(world_size=2))
    job(tmp_path, state=state)
    assert faults(tmp_path) == set()


def test_a_rollback_within_one_process_counts_once(tmp_path):
    batches = loader()
    with vlmpack.Recorder(tmp_path) as recorder:
        states = [batches.state_dict() for _ in islice(recorder.watch(batches), 5)]
        batches.load_state_dict(states[1])
        list(recorder.watch(batches))
    audit = vlmpack.audit_logs(tmp_path)
    assert audit.ok and audit.training[0].rolled_back_steps == 3


@pytest.mark.parametrize("make", [loader, stream])
@pytest.mark.parametrize(
    ("saved", "told", "found"),
    [
        pytest.param(None, None, {"replayed", "repeated"}, id="the state is forgotten"),
        pytest.param(None, 2, {"repeated"}, id="and the model's steps are known"),
        pytest.param(None, 0, set(), id="a declared fresh start"),
        pytest.param(1, 2, {"repeated"}, id="the state is behind the model"),
        pytest.param(3, 2, {"gap"}, id="the state is ahead of the model"),
        pytest.param(4, None, {"gap"}, id="the state is ahead of the logs"),
        pytest.param(2, None, set(), id="sound"),
    ],
)
def test_a_resume_that_replays_or_skips_is_caught_at_once(tmp_path, make, saved, told, found):
    states = job(tmp_path / "other", make=make, stop=4)
    job(tmp_path / "logs", make=make, stop=3)
    job(tmp_path / "logs", make=make, state=saved and states[saved - 1], told=told, stop=1)
    assert faults(tmp_path / "logs") == found


def test_a_state_that_only_one_rank_restores_is_caught(tmp_path):
    state = job(tmp_path, stop=4)[2]

    def make(rank, world_size):
        batches = loader(None, rank, world_size)
        if rank == 0:
            batches.load_state_dict(state)
        return batches

    job(tmp_path, make=make)
    assert {"ranks disagree", "unequal steps"} <= faults(tmp_path)


def test_logs_that_begin_after_a_resume_say_so(tmp_path):
    state = job(tmp_path / "first", stop=3)[-1]
    job(tmp_path / "second", state=state, told=3)
    audit = vlmpack.audit_logs(tmp_path / "second")
    assert audit.ok and kinds(audit.notes) == {"late start"}
    assert sorted(audit.samples_in_step(4)) == loader(world_size=2).samples_in_step(3)


def test_steps_and_samples_are_found_where_the_loader_put_them(tmp_path):
    job(tmp_path, grad_accum=2)
    audit, batches = vlmpack.audit_logs(tmp_path), loader(world_size=2, grad_accum=2)
    planned = batches.samples_in_step(1, epoch=1)
    assert sorted(audit.samples_in_step(1, epoch=1)) == planned
    assert sorted(audit.samples_in_step(len(batches) // 2 + 2)) == planned
    assert [(at.epoch, at.step, at.rank) for at in audit.locate(planned[0])] == [
        (epoch, at.step, at.rank) for epoch in (0, 1) for at in batches.locate(planned[0], epoch)
    ]


@pytest.mark.parametrize("eval_ranks", [1, 2])
def test_tensor_parallel_ranks_and_repeated_evaluation_are_sound(tmp_path, monkeypatch, eval_ranks):
    monkeypatch.setenv("WORLD_SIZE", "4")
    for process in range(4):
        monkeypatch.setenv("RANK", str(process))
        held_out = loader(sides()[1], process // 2 % eval_ranks, eval_ranks, max_tokens=150)
        with vlmpack.Recorder(tmp_path) as recorder:
            next(recorder.watch(held_out))  # a trial of one batch, as before training
            for batch in recorder.watch(loader(None, process // 2, 2)):
                if batch.step < 3:
                    list(recorder.watch(held_out))
    audit = vlmpack.audit_logs(tmp_path)
    assert audit.faults == [] and kinds(audit.notes) == {"shared rank", "unfinished"}
    assert audit.training[0].times_seen == {0: 10, 1: 60}
    assert (audit.evaluation[0].passes, audit.evaluation[0].distinct) == (4, 10)


def test_evaluation_by_only_one_of_the_loaders_ranks_loses_samples(tmp_path):
    for rank in range(2):
        with vlmpack.Recorder(tmp_path, rank, 2) as recorder:
            list(recorder.watch(loader(None, rank, 2)))
            if rank == 0:
                list(recorder.watch(loader(sides()[1], rank, 2)))
    assert faults(tmp_path) == {"lost"}


@pytest.mark.parametrize("same_data", [True, False])
def test_overlap_is_judged_within_one_source(tmp_path, same_data):
    held_out = sides()[0] if same_data else dataset(5, seed=9, images=(0,))
    with vlmpack.Recorder(tmp_path) as recorder:
        list(recorder.watch(loader()))
        list(recorder.watch(loader(held_out), split="eval"))
    assert faults(tmp_path) == ({"overlap"} if same_data else set())


def test_a_stream_resumed_at_an_epochs_end_counts_once(tmp_path):
    per_epoch = sum(1 for _ in stream(world_size=2))
    state = job(tmp_path, make=stream, stop=per_epoch + 2)[per_epoch - 1]
    job(tmp_path, make=stream, state=state)
    audit = vlmpack.audit_logs(tmp_path)
    assert audit.faults == [] and audit.training[0].rolled_back_steps == 2
    assert audit.training[0].times_seen == {0: 1, 2: 40}


@pytest.mark.parametrize(("samples", "found"), [(41, set()), (42, {"lost"})])
def test_a_stream_is_checked_against_a_count_of_its_records(tmp_path, samples, found):
    with vlmpack.Recorder(tmp_path) as recorder:
        recorder.expect(samples)
        list(recorder.watch(stream()))
    assert faults(tmp_path) == found


def test_a_streams_eval_side_is_logged_as_such(tmp_path):
    with vlmpack.Recorder(tmp_path) as recorder:
        for side in ("train", "eval"):
            list(recorder.watch(stream(eval_fraction=0.25, side=side)))
    audit = vlmpack.audit_logs(tmp_path)
    assert audit.ok and audit.training[0].distinct + audit.evaluation[0].distinct == 40


def test_streams_of_different_iterables_are_told_apart_by_name(tmp_path):
    with vlmpack.Recorder(tmp_path) as recorder:
        for seed, split in enumerate(("train", "eval")):
            batches = vlmpack.stream(iter(records(4, seed=seed)), processor(), 512, num_workers=0)
            list(recorder.watch(batches, split=split, source=f"file {seed}"))
    audit = vlmpack.audit_logs(tmp_path)
    assert audit.ok and audit.training[0].distinct == audit.evaluation[0].distinct == 4


def test_prompts_for_generation_are_not_logged_as_training(tmp_path):
    prompts = vlmpack.PromptLoader(sides()[1], 4)
    with vlmpack.Recorder(tmp_path) as recorder:
        list(recorder.watch(loader()))
        with pytest.raises(vlmpack.SettingsError, match='split="generation"'):
            list(recorder.watch(prompts))
        for _ in range(2):
            list(recorder.watch(prompts, split="generation"))
    audit = vlmpack.audit_logs(tmp_path)
    assert (audit.ok, audit.evaluation[0].passes, audit.evaluation[0].distinct) == (True, 2, 10)
