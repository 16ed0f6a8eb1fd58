"""The life cycle that every kind of loader must keep."""

import json
import pickle
import warnings
from itertools import islice
from pathlib import Path

import pytest
from support.data import ids_in, processor, write_llava
from support.processes import own_threads, python
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import vlmpack
from vlmpack import SettingsError, VlmpackWarning

EVERY_SAMPLE = list(range(60))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_llava(tmp_path_factory.mktemp("contract"), 60)


@pytest.fixture(params=["Loader", "Stream"])
def kind(request):
    return request.param


@pytest.fixture
def make(kind, path):
    def make(state=None, source=path, **settings):
        if kind == "Loader":
            loader = vlmpack.Loader(vlmpack.load(source, processor()), 600, **settings)
        else:
            loader = vlmpack.stream(source, processor(), 600, window=16, **settings)
        if state is not None:
            loader.load_state_dict(json.loads(json.dumps(state)))
        return loader

    with warnings.catch_warnings():
        warnings.simplefilter("error", VlmpackWarning)
        yield make


def run(loader):
    """A whole pass: its batches' ids, and the state before the first batch and after each."""
    batches, states = [], [loader.state_dict()]
    for batch in loader:
        batches.append(batch.sample_ids)
        states.append(loader.state_dict())
    return batches, states


@pytest.mark.parametrize("num_workers", [0, 2])
def test_every_pass_is_whole_and_its_order_follows_the_epoch(make, num_workers):
    loader = make(num_workers=num_workers)
    first = ids_in(loader)
    loader.set_epoch(0)
    again, second = ids_in(loader), ids_in(loader)
    assert first == again != second
    assert sorted(first) == sorted(second) == EVERY_SAMPLE
    assert (loader.epoch, loader.stats().samples, own_threads()) == (1, 60, [])


def test_epochs_gives_each_in_its_own_order_and_resumes_at_any_batch(make):
    loader, expected = make(), []
    for epoch in range(3):
        loader.set_epoch(epoch)
        expected += [(epoch, batch.sample_ids) for batch in loader]
    loader, states = make(), []
    for batch in loader.epochs(3):
        assert (batch.epoch, batch.sample_ids) == expected[len(states)]
        states.append(loader.state_dict())
    first_end = sum(epoch == 0 for epoch, _ in expected)
    for done in (1, first_end, first_end + 2, len(expected)):
        rest = make(states[done - 1]).epochs(3)
        assert [(batch.epoch, batch.sample_ids) for batch in rest] == expected[done:]
    assert not list(make(states[-1]).epochs(2))


def test_epochs_counts_from_the_start_of_the_run_and_never_gives_nothing_in_silence(make):
    loader = make()
    next(loader.epochs(1))
    assert not own_threads()
    list(loader), list(loader)  # looks at the data
    assert sorted(ids_in(loader.epochs(1))) == EVERY_SAMPLE
    with pytest.raises(SettingsError, match=r"use epochs\(2\)"):
        loader.epochs(1)
    assert {batch.epoch for batch in loader.epochs(2)} == {1}


def test_a_recorder_logs_each_pass_of_epochs(make, tmp_path):
    with vlmpack.Recorder(tmp_path) as recorder:
        assert len(ids_in(recorder.watch(make().epochs(2)))) == 120
    lines = list(map(json.loads, recorder.path.read_text().splitlines()))
    assert [line["epoch"] for line in lines if line.get("event") == "pass"] == [0, 1]
    assert vlmpack.audit_logs(tmp_path).ok


def test_resuming_at_every_batch_gives_the_rest_and_says_where_it_starts(make):
    batches, states = run(make(grad_accum=2))
    for done, state in enumerate(states):
        loader = make(state, grad_accum=2)
        loader.set_epoch(loader.epoch)
        start = loader.next_pass()
        assert (start.step, start.turn, start.first_turn) == (done // 2, done % 2, done % 2)
        assert loader.resumed
        assert run(loader) == (batches[done:], states[done:])
        assert not loader.resumed


@pytest.mark.parametrize("held", [False, True])
def test_a_resumed_pass_that_is_left_at_its_last_batch_is_followed_by_a_whole_one(make, held):
    batches, states = run(make())
    loader = make(states[3])
    running = iter(loader)
    list(islice(running, len(batches) - 3))
    if not held:
        del running
    loader.set_epoch(0)
    again, saved = run(loader)
    assert (again, saved[1:]) == (batches, states[1:])


def test_a_resumed_pass_that_is_left_earlier_starts_from_the_restored_position_again(make):
    batches, states = run(make())
    loader = make(states[3])
    next(iter(loader))
    assert run(loader)[0] == batches[3:]


def test_rewind_drops_a_restored_position(make):
    batches, states = run(make())
    loader = make(states[3])
    loader.rewind(0)
    assert run(loader) == (batches, states)


def test_going_back_from_a_restored_epoch_is_an_error(make):
    loader = make()
    loader.set_epoch(2)
    resumed = make(loader.state_dict())
    with pytest.raises(vlmpack.ResumeError, match=r"loader.epochs\(n\)"):
        resumed.set_epoch(0)
    resumed.rewind(0)
    assert run(resumed) == run(make())


@pytest.mark.parametrize("taken", [0, 1])
@pytest.mark.parametrize("move", ["set_epoch", "load_state_dict"])
def test_moving_the_loader_inside_a_pass_is_an_error_and_not_a_short_epoch(make, move, taken):
    loader = make()
    argument = 1 if move == "set_epoch" else loader.state_dict()
    running = iter(loader)
    list(islice(running, taken))
    getattr(loader, move)(argument)
    assert not own_threads()
    with pytest.raises(SettingsError, match="during this pass"):
        next(running)
    assert sorted(ids_in(loader)) == EVERY_SAMPLE


def test_setting_the_same_epoch_inside_a_pass_changes_nothing(make):
    batches, states = run(make())
    loader, seen = make(), []
    for batch in loader:
        loader.set_epoch(0)
        seen.append((batch.sample_ids, loader.state_dict()))
    assert seen == list(zip(batches, states[1:], strict=True))


def test_the_next_epoch_may_be_chosen_at_the_last_batch(make):
    count, loader = len(run(make())[0]), make()
    for batch in loader:
        if batch.index + 1 == count:
            loader.set_epoch(1)
    assert {batch.epoch for batch in loader} == {1}


@pytest.mark.parametrize("taken", [0, 1, None])
def test_a_second_iterator_does_not_move_the_saved_position(make, taken):
    batches, states = run(make())
    loader = make()
    running = iter(loader)
    list(islice(running, 3))
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        second = iter(loader)
        assert [batch.sample_ids for batch in islice(second, taken)] == batches[:taken]
    assert ["second pass" in str(each.message) for each in warned] == [True] * (taken != 0)
    assert loader.state_dict() == states[3]
    assert [batch.sample_ids for batch in running] == batches[3:]
    second.close()
    assert loader.state_dict() == states[-1]


@pytest.mark.parametrize(("taken", "chooses_epoch"), [(1, False), (3, True)])
def test_an_iterator_left_over_from_a_look_at_the_data_does_not_hold_the_position(
    make, taken, chooses_epoch
):
    _, states = run(make())
    loader = make()
    left_over = iter(loader)
    list(islice(left_over, taken))
    if chooses_epoch:
        loader.set_epoch(0)
    assert run(loader)[1][1:] == states[1:]
    left_over.close()
    assert loader.state_dict() == states[-1]


def test_a_state_that_may_be_of_either_of_two_passes_is_warned_of(make):
    loader = make()
    for _ in loader:
        list(loader)
        with pytest.warns(VlmpackWarning, match="state of a second pass"):
            loader.state_dict()
        break


def test_closing_ends_the_threads_and_keeps_the_position(make):
    loader = make()
    running = iter(loader)
    list(islice(running, 2))
    state = loader.state_dict()
    assert own_threads()
    loader.close()
    assert (own_threads(), loader.state_dict()) == ([], state)


def test_an_unreadable_image_stops_the_loop_or_is_listed(make, tmp_path, caplog):
    source = write_llava(tmp_path, 12)
    (tmp_path / "7.jpg").write_bytes((tmp_path / "7.jpg").read_bytes()[:900])
    with pytest.raises(vlmpack.BadRecordError, match=r"line 8: .*7\.jpg.*on_error"):
        list(make(source=source, on_error="raise"))
    loader = make(source=source, on_error="skip")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Left out")
        assert sorted(ids_in(loader)) == [n for n in range(12) if n != 7]
    assert [entry.id for entry in loader.skipped] == [7]
    assert "7.jpg" in caplog.text


@pytest.mark.parametrize(
    ("count", "unreadable", "message"),
    [(12, range(2, 12), "10 of 12"), (120, range(70, 120), "samples with images were all")],
)
def test_skipping_has_a_ceiling(make, tmp_path, count, unreadable, message):
    source = write_llava(tmp_path, count)
    for number in unreadable:
        (tmp_path / f"{number}.jpg").write_bytes((tmp_path / f"{number}.jpg").read_bytes()[:900])
    settings = {"source": source, "on_error": "skip", "shuffle": False, "strategy": "greedy"}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Left out")
        with pytest.raises(vlmpack.DataError, match=message):
            list(make(**settings))
        assert ids_in(make(**settings, max_bad_fraction=1)) == list(range(unreadable.start))


@pytest.mark.parametrize("epoch", ["1", -1, 1.5, None])
def test_a_state_with_an_unusable_epoch_is_refused(make, epoch):
    with pytest.raises(vlmpack.ResumeError, match="damaged"):
        make(make().state_dict() | {"epoch": epoch})


class Ids(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return (ids_in([batch]) for batch in self.batches())


def through_workers(batches, workers):
    context = {"multiprocessing_context": "fork"} if workers else {}
    running = iter(DataLoader(Ids(batches), batch_size=None, num_workers=workers, **context))
    try:
        return sorted(sample for ids in running for sample in ids)
    finally:
        if workers:  # left to the garbage collector after an error, each takes 5 s to end
            running._shutdown_workers()


@pytest.mark.parametrize("ranks", [{}, {"rank": 0, "world_size": 2}])
@pytest.mark.parametrize("begun", [False, True])
def test_data_loader_workers_that_would_repeat_samples_are_refused(make, ranks, begun):
    batches = iter(make(**ranks)) if begun else make(**ranks)
    with pytest.raises(SettingsError, match=r"vlmpack .* 2 DataLoader workers.* num_workers=0"):
        through_workers(lambda: batches, 2)


def test_data_loader_workers_that_repeat_nothing_are_not(make):
    loader = make()
    assert through_workers(lambda: loader, 0) == through_workers(lambda: loader, 1) == EVERY_SAMPLE
    shards = [make(rank=rank, world_size=2) for rank in range(2)]
    assert through_workers(lambda: shards[get_worker_info().id], 2) == EVERY_SAMPLE


def test_workers_may_each_make_a_loader_of_their_own_records(make, tmp_path):
    paths = [write_llava(tmp_path, 5 + n, name=f"{n}.jsonl") for n in range(2)]
    own = lambda **how: make(source=paths[get_worker_info().id], **how)  # noqa: E731
    with pytest.raises(SettingsError, match="check_ranks=False"):
        through_workers(own, 2)
    assert len(through_workers(lambda: own(check_ranks=False), 2)) == 11


def test_a_copy_in_a_worker_keeps_its_rank(make, monkeypatch):
    with monkeypatch.context() as launched:
        launched.setenv("RANK", "1")
        launched.setenv("WORLD_SIZE", "2")
        loader = make()
        pickled = pickle.dumps(loader)
    assert through_workers(lambda: pickle.loads(pickled), 1) == sorted(ids_in(loader))


def test_a_pickled_loader_has_the_same_epoch_position_and_batches(make):
    loader = make(rank=1, world_size=2)
    loader.set_epoch(2)
    batches, states = run(loader)
    loader.load_state_dict(states[1])
    running = iter(loader)
    next(running)
    copy = pickle.loads(pickle.dumps(loader))
    assert (copy.epoch, copy.rank, copy.resumed, copy.state_dict()) == (2, 1, True, states[2])
    assert run(copy)[0] == batches[1:]
    assert {batch.epoch for batch in pickle.loads(pickle.dumps(copy))} == {3}
    assert [batch.sample_ids for batch in running] == batches[2:]


def test_a_loader_given_to_spawned_ranks_is_sharded_between_them(kind, path, tmp_path):
    python(Path(__file__).with_name("job_spawned.py"), kind, path, tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert len(ranks[0]) == len(ranks[1])
    assert {epoch for batches in ranks for epoch, _ in batches} == {3}
    assert sorted(i for batches in ranks for _, ids in batches for i in ids) == EVERY_SAMPLE
