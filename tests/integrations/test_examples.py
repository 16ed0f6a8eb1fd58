"""What each example does on real processes: two epochs, two batches a step."""

import pytest
import torch
from support import data as tiny
from support.training import EXAMPLES, MAX_TOKENS, check_eval_loss, check_gradients, ids_of

import vlmpack
from vlmpack.audit.verdict import audit_logs

pytestmark = pytest.mark.parametrize("name", EXAMPLES)


@pytest.fixture(scope="module")
def per_epoch(workshop):
    loader = vlmpack.Loader(workshop.train, MAX_TOKENS, grad_accum=2, rank=0, world_size=2)
    assert len(loader) >= 4  # so that a checkpoint can fall within an epoch
    return len(loader) // 2


def test_each_sample_is_trained_on_once_an_epoch(name, two_ranks, workshop):
    runs = two_ranks[name]
    assert ids_of(runs, epoch=0) == ids_of(runs, epoch=1) == list(workshop.train.ids)
    first, second = ([b.ids for b in runs[0].of("train") if b.epoch == e] for e in (0, 1))
    assert first != second


def test_the_learning_rate_reaches_zero_as_the_data_ends(name, two_ranks, per_epoch):
    steps = 2 * per_epoch
    for run in two_ranks[name]:
        assert run.rates == pytest.approx([1e-3 * (1 - step / steps) for step in range(steps)])
        assert len(run.of("train")) == 2 * steps


def test_gradients_equal_those_of_the_samples_unpacked_in_one_process(name, two_ranks, workshop):
    runs = two_ranks[name]
    ids = ids_of(runs, epoch=0, step=0)
    assert len(ids) > 4  # more samples than rows
    for run in runs:
        check_gradients(run.gradients, tiny.model(), workshop.data, ids)


def test_evaluation_sees_each_sample_once_and_weighs_tokens_alike(name, two_ranks, workshop):
    runs = two_ranks[name]
    assert ids_of(runs, "eval") == sorted(2 * list(workshop.val.ids))  # once after each epoch
    for run in runs:
        check_eval_loss(run, tiny.model(), workshop.val)


@pytest.mark.parametrize("where", ["first epoch", "between epochs", "second epoch"])
def test_resuming_is_exact_and_decodes_nothing_that_it_skips(name, where, two_ranks, per_epoch):
    step = {"first epoch": 1, "between epochs": per_epoch, "second epoch": per_epoch + 1}[where]
    for whole, resumed in zip(two_ranks[name], two_ranks[name, step], strict=True):
        assert resumed.of("train") == whole.of("train")[2 * step :]
        assert resumed.rates == whole.rates[step:]
        torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)
        assert sorted(resumed.decoded) == sorted(ids_of([resumed]) + ids_of([resumed], "eval"))


@pytest.mark.parametrize("resumed", [[], ["from-1"], ["other"]], ids=str)
def test_the_audit_finds_no_fault_in_a_runs_logs(name, resumed, one_rank, workshop):
    found = audit_logs([workshop.folder / name / run / "logs" for run in ["whole", *resumed]])
    assert found.ok, found.to_dict()
    assert len(found.locate(workshop.train.ids[0])) >= 2


def test_one_rank_with_the_same_step_size_continues_the_same_run(name, two_ranks, one_rank):
    whole, (resumed,) = two_ranks[name], one_rank[name, "same step"]
    steps = sorted({(batch.epoch, batch.step) for batch in whole[0].of("train")})
    for epoch, step in steps[1:]:
        assert ids_of([resumed], epoch=epoch, step=step) == ids_of(whole, epoch=epoch, step=step)
    assert resumed.rates == whole[0].rates[1:]
    assert resumed.eval_loss == pytest.approx(whole[0].eval_loss, rel=1e-5)


def test_another_step_size_still_gives_each_sample_once(name, two_ranks, one_rank, workshop):
    before = ids_of(two_ranks[name], epoch=0, step=0)
    (resumed,) = one_rank[name, "other step"]
    everything = list(workshop.train.ids)
    assert sorted(before + ids_of([resumed], epoch=0)) == ids_of([resumed], epoch=1) == everything
    assert len(resumed.of("train")) == 3 * len(resumed.rates)
    if name in ("trainer", "sft"):  # which also fit the schedule to the new number of steps
        steps = 1 + len(resumed.rates)
        assert resumed.rates[1:] == pytest.approx([1e-3 * (1 - n / steps) for n in range(2, steps)])
