"""Three real ranks under torchrun. job.py holds the scenarios."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.data import records
from support.processes import torchrun


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    table = pa.Table.from_pylist(records(60))
    pq.write_table(table, folder / "one.parquet")
    (folder / "uneven").mkdir()
    for number, (start, end) in enumerate([(0, 1), (1, 47), (47, 50), (50, 60)]):
        pq.write_table(table[start:end], folder / "uneven" / f"{number}.parquet")
    torchrun(3, Path(__file__).with_name("job.py"), folder)
    ranks = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(3)]
    return {name: [rank[name] for rank in ranks] for name in ranks[0]}


def ids_of(*ranks):
    return sorted(i for rank in ranks for batch in rank["batches"] for i in batch["ids"])


@pytest.mark.parametrize(
    ("name", "count"),
    [("uneven shards", 60), ("one shard", 60), ("generator", 60), ("two records", 2)],
)
def test_ranks_end_together_and_measure_only_their_own(outcome, name, count):
    ranks = outcome[name]
    (length,) = {len(rank["batches"]) for rank in ranks}
    assert length % 2 == 0
    assert ids_of(*ranks) == list(range(count))
    assert all(rank["measured"] == len(ids_of(rank)) for rank in ranks)
    batches = [batch for rank in ranks for batch in rank["batches"]]
    for batch in batches:
        assert batch["has_image"]
        step = [other["labels"] for other in batches if other["step"] == batch["step"]]
        assert batch["step_labels"] == sum(step)


def test_rank_zeros_state_resumes_every_rank(outcome):
    for rank in outcome["resume"]:
        assert len(rank["rests"]) == 4
        assert all(rest == rank["whole"][int(done) :] for done, rest in rank["rests"].items())


def test_leaving_early_leaves_no_thread_and_the_next_pass_is_whole(outcome):
    ranks = outcome["leave early"]
    assert [(len(rank["first"]), rank["threads"]) for rank in ranks] == [(2, [])] * 3
    assert ids_of(*ranks) == list(range(60))


def test_processes_that_share_a_rank_get_the_same_batches(outcome):
    first, second, third = outcome["shared numbers"]
    assert first == third
    assert ids_of(first, second) == list(range(60))


@pytest.mark.parametrize(
    ("name", "error"), [("source fails", "OSError: the disk"), ("worker fails", "ZeroDivision")]
)
def test_one_ranks_failure_is_raised_on_all(outcome, name, error):
    first, failed, third = outcome[name]
    assert failed.startswith(error)
    assert first == third == f"RankMismatchError: Rank 1 failed with {failed}"


def test_a_rank_that_leaves_alone_is_named(outcome):
    assert all("Rank 1 left the loop" in error for error in outcome["one rank leaves"][::2])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("other seed", "differ in seed"),
        ("other columns", "differ in columns option"),
        ("divided already", "same record"),
        ("one source is short", "same records"),
        ("rows: other workers", "num_workers"),
        ("rows: other order", "first sample"),
        ("rows: fails", "sample 99 is unreadable"),
    ],
)
def test_no_rank_trains_on_or_hangs_after_a_fault(outcome, name, message):
    assert all(isinstance(error, str) and message in error for error in outcome[name])


@pytest.mark.parametrize("name", ["no workers", "made before the group", "persistent", "spawned"])
def test_data_loaders_over_rows_give_equal_batches_and_every_sample_once(outcome, name):
    epochs = list(zip(*outcome[f"rows: {name}"], strict=True))
    assert len(epochs) == 2 and epochs[0] != epochs[1]
    for ranks in epochs:
        assert ranks[0]["rows"] == ranks[1]["rows"] == ranks[2]["rows"]
        assert sorted(i for rank in ranks for i in rank["ids"]) == list(range(150))


def test_a_rank_reads_only_its_own_rows_samples(outcome):
    for rank in outcome["rows: reads"]:
        assert sorted(rank["read"]) == [0, *sorted(rank["ids"])]  # the first is compared


def test_endless_rows_differ_between_ranks(outcome):
    seen = [i for rank in outcome["rows: infinite"] for i in rank]
    assert len(set(seen)) == len(seen) > 60
