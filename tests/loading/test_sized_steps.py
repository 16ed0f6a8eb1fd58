"""`samples_per_step` in the `Loader`, and settings that follow a restored state."""

import json
from collections import Counter, defaultdict
from itertools import islice

import pytest
import transformers
from support import data as tiny, kits, sharing

import vlmpack

pytestmark = pytest.mark.filterwarnings("error::vlmpack.VlmpackWarning")


@pytest.fixture(scope="module")
def data():
    return vlmpack.load(sharing.questions(30, most=9), tiny.processor())


def job(data, ranks, size=16, **options):
    options |= {"samples_per_step": size, "world_size": ranks, "num_workers": 0}
    return [vlmpack.Loader(data, 400, rank=rank, **options) for rank in range(ranks)]


def run(loaders, batches=None):
    """The ids in each step. All ranks must agree on where steps end, and on what they hold."""
    steps, is_open = defaultdict(list), False
    passes = [islice(loader, batches) for loader in loaders]
    for together in zip(*passes, strict=True):
        ((step, ends, samples),) = {(b.step, b.ends_step, b.num_samples) for b in together}
        assert (step in steps) == is_open
        steps[step] += [i for batch in together for row in batch.sample_ids for i in row]
        assert len(steps[step]) == samples or not ends
        is_open = not ends
    return {step: sorted(ids) for step, ids in steps.items()}


def resumed(loaders, state):
    for loader in loaders:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


@pytest.mark.parametrize("share_prefix", [False, True])
def test_every_step_is_exact_and_the_same_on_any_number_of_ranks(data, share_prefix):
    steps = run(job(data, 1, share_prefix=share_prefix))
    assert [len(ids) for ids in steps.values()] == [16] * (len(data) // 16) + [len(data) % 16]
    assert sorted(i for ids in steps.values() for i in ids) == list(data.ids)
    assert run(loaders := job(data, 3, share_prefix=share_prefix)) == steps
    assert vlmpack.count_steps(loaders[0], 2) == 2 * len(steps)
    assert loaders[0].samples_in_step(2) == steps[2]


@pytest.mark.parametrize("share_prefix", [False, True])
def test_resuming_on_other_ranks_keeps_the_steps_or_at_least_each_sample_once(data, share_prefix):
    whole = run(job(data, 1, share_prefix=share_prefix))
    ends = [batch.ends_step for batch in job(data, 1, share_prefix=share_prefix)[0]]
    at_end = ends.index(True, 3) + 1
    for batches in (at_end, ends.index(False, at_end) + 1):
        before = run(first := job(data, 1, share_prefix=share_prefix), batches)
        second = resumed(job(data, 2, share_prefix=share_prefix), first[0].state_dict())
        to_come = second[0].next_pass().steps
        after = run(second)
        assert [*before, *after] == list(range(len(before) + to_come))
        assert sorted(i for ids in (before | after).values() for i in ids) == list(data.ids)
        assert {len(ids) for ids in [*after.values()][:-1]} == {16}
        assert (before | after == whole) == (batches == at_end)


def test_resuming_within_a_step_gives_the_same_batches(data):
    (loader,) = job(data, 1, share_prefix=True)
    running = iter(loader)
    next(batch for batch in running if batch.step and not batch.ends_step)
    (again,) = resumed(job(data, 1, share_prefix=True), loader.state_dict())
    assert [(b.step, b.sample_ids) for b in again] == [(b.step, b.sample_ids) for b in running]


def test_one_image_takes_only_its_share_of_a_step():
    made = [sharing.record([(n % 12, (40, 30))], (f"Question {n}?", "No")) for n in range(576)]
    data = vlmpack.load(made, tiny.processor())

    def images_in_step(**options):
        (loader,) = job(data, 1, 8, share_prefix=True, **options)
        steps = (loader.samples_in_step(step) for step in range(72))
        return sum(len({i % 12 for i in ids}) for ids in steps) / 72

    assert 3.3 < images_in_step() <= 4
    assert images_in_step(max_group_share=1) == 1


def test_a_common_prompt_is_shared_and_leaves_no_rank_without_work():
    prompt = "Look at the bar chart, and say which of the squares is on the left. "
    made = [sharing.record([], (f"{prompt}{n}?", "red " * (n % 5 + 1))) for n in range(128)]
    data = vlmpack.load(made, kits.processor("text"))
    options = {"samples_per_step": 64, "share_prefix": True, "max_group_share": 1, "world_size": 4}
    for rank in range(4):
        batches = list(vlmpack.Loader(data, 4096, rank=rank, **options))
        assert len(batches) == 2
        assert all(batch.shares_prefix for batch in batches)


@pytest.mark.parametrize("share_prefix", [False, True])
def test_a_local_plan_of_a_mixture_has_exact_steps(data, tmp_path, share_prefix):
    for shard in range(8):
        records = [tiny.llava_record(f"{shard} and {n}?") for n in range(5 + shard)]
        tiny.write_jsonl(tmp_path / f"{shard}.jsonl", records)
    text = vlmpack.load(tmp_path / "*.jsonl", tiny.processor(), text_only=True)
    mixed = vlmpack.mix([text, data], repeats=[2, 0.25])
    loaders = job(mixed, 4, 10, shard_window=2, ranks_per_node=2, share_prefix=share_prefix)
    *full, last = run(loaders).values()
    assert {len(ids) for ids in full} == {10}
    seen = Counter(i for ids in (*full, last) for i in ids)
    assert seen == Counter(loaders[0].epoch_samples()["expected"].tolist())


@pytest.mark.parametrize("kind", ["free", "sized", "stream"])
def test_long_samples_are_planned_apart_under_longrope(tmp_path, kind):
    tokenizer, limit = kits.processor("text"), 100
    tokenizer.save_pretrained(tmp_path)
    factors = dict.fromkeys(("short_factor", "long_factor"), [1.0] * 8)
    rope = {"rope_type": "longrope", "original_max_position_embeddings": limit, "factor": 4.0}
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "max_position_embeddings": 400}
    transformers.LlamaConfig(**sizes, rope_parameters=rope | factors).save_pretrained(tmp_path)
    made = [sharing.record([], ("What is it?", "red " * (3 + n % 4 * 40))) for n in range(24)]
    options = {"batch_size": 2, "share_prefix": True, "num_workers": 0}
    if kind == "stream":
        loader = vlmpack.stream(made, tmp_path, 400, **options)
    else:
        size = 8 if kind == "sized" else None
        loader = vlmpack.Loader(vlmpack.load(made, tmp_path), 400, samples_per_step=size, **options)
    lengths = [[n for row in batch.sample_lengths for n in row] for batch in loader]
    assert sum(map(len, lengths)) == 24
    assert {len(batch) for batch in lengths if max(batch, default=0) > limit} == {1}
    assert max(map(len, lengths)) > 1
