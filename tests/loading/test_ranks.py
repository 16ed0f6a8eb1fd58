import json
import re
from pathlib import Path

import pytest
from support.data import processor, write_llava
from support.processes import torchrun

import vlmpack

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llava(tmp_path_factory.mktemp("agreement"), 40).parent


@pytest.fixture(scope="module")
def job(folder):
    """For each scenario of the job, what the four ranks got."""
    torchrun(4, HERE / "job_agreement.py", folder, PYTHONHASHSEED="random")
    ranks = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(4)]
    return {name: [results[name] for results in ranks] for name in ranks[0]}


def together(results):
    assert len({result["batches"] for result in results}) == 1
    return sorted(sample for result in results for sample in result["ids"])


def test_all_ranks_split_as_one_process_does(job, folder):
    train, val = vlmpack.load(folder / "train.jsonl", processor()).split(eval_fraction=0.25)
    assert job["split"] == [{"train": list(train.ids), "val": list(val.ids)}] * 4


def test_training_and_evaluation_see_each_sample_once_in_equal_steps(job):
    assert together(job["train"]) == together(job["own cache"]) == job["split"][0]["train"]
    assert together(job["val"]) == job["split"][0]["val"]


@pytest.mark.parametrize(
    ("scenario", "named"),
    [
        ("seed", "seed"),
        ("split seed", "split"),
        ("batch size", "batch_size"),
        ("reduction", "loss_reduction"),
        ("epoch", "epoch"),
        ("resume", "resume position"),
    ],
)
def test_every_rank_stops_with_what_differs(job, scenario, named):
    assert all(f"differ in {named}" in message for message in job[scenario])


def test_ranks_that_share_a_data_parallel_rank_get_the_same_batches(job):
    results = job["tensor parallel"]
    assert results[::2] == results[1::2]
    assert together(results[::2]) == job["split"][0]["train"]


def test_process_groups_are_independent(job):
    assert together(job["groups"][:2]) == together(job["groups"][2:]) == job["split"][0]["train"]


def test_a_loader_for_one_rank_waits_for_nobody(job):
    assert together(job["alone"][1:2]) == job["split"][0]["train"]


def test_ranks_that_solve_differently_settle_on_one_solution(job):
    assert len(job["solution"][0]) == 1
    assert job["solution"] == job["solution"][:1] * 4


def test_a_rank_that_never_comes_is_named(job):
    assert all("Ranks [3] of 4 did not start" in message for message in job["absent"][:3])


def test_a_rank_number_that_no_process_has_is_named_without_waiting(job):
    assert all("Ranks [1] of 2 did not start" in message for message in job["same rank"])


def test_ranks_that_differ_in_world_size_do_not_wait_for_each_other(job):
    assert re.search("differ in world_size|did not start", job["world size"][3])


def test_a_loader_made_before_the_job_began_is_refused(job):
    assert all("after init_process_group" in message for message in job["too early"])


def test_a_killed_job_resumes_on_another_world_size_exactly_once(tmp_path):
    write_llava(tmp_path, 40)

    def trained():
        return sorted(json.loads((tmp_path / "checkpoint.json").read_text())["trained"])

    assert torchrun(2, HERE / "job_killed.py", tmp_path, check=False).returncode != 0
    assert 0 < len(trained()) < 40
    torchrun(3, HERE / "job_killed.py", tmp_path)
    assert trained() == [[epoch, sample] for epoch in range(2) for sample in range(40)]
