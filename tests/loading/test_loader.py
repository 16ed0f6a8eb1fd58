import logging
import sys

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support.data import dataset, ids_in, image_bytes, model, processor, write_llava
from support.processes import own_threads

import vlmpack
from vlmpack.loading.indexed import loader as loader_module
from vlmpack.planning import STRATEGIES

BUDGETS = {"max_tokens": 400, "max_images": 12}


@pytest.fixture(scope="module")
def data():
    return dataset(50)


def all_ranks(data, world_size, **settings):
    settings = BUDGETS | settings
    return [
        vlmpack.Loader(data, rank=r, world_size=world_size, **settings) for r in range(world_size)
    ]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("world_size", "batch_size", "grad_accum"), [(1, 1, 1), (3, 2, 2)])
def test_every_sample_comes_once_within_the_budgets_and_len_is_exact(
    data, strategy, world_size, batch_size, grad_accum
):
    loaders = all_ranks(
        data, world_size, strategy=strategy, batch_size=batch_size, grad_accum=grad_accum
    )
    epochs = [list(loader) for loader in loaders]
    assert {len(batches) for batches in epochs} == {len(loader) for loader in loaders}
    assert len(epochs[0]) % grad_accum == 0
    batches = [batch for batches in epochs for batch in batches]
    assert sorted(ids_in(batches)) == list(data.ids)
    for batch in batches:
        assert len(batch["input_ids"]) == batch_size
        assert batch["input_ids"].shape[1] <= 400
        assert all(data.index.images[row].sum() <= 12 for row in batch.sample_ids)


def test_packed_rows_are_padded_only_to_the_batch_s_longest():
    for batch in vlmpack.Loader(dataset(20, images=(1,)), 4000, max_images=12, batch_size=2):
        assert batch["input_ids"].shape[1] == max(map(sum, batch.sample_lengths)) < 4000


def test_pad_goes_to_the_longest_sample_and_pad_max_to_the_budget(data):
    pictures = data.select(i for i in data.ids if data.index.images[i])
    for batch in vlmpack.Loader(pictures, 400, strategy="pad", batch_size=4):
        assert batch["input_ids"].shape[1] == data.index.tokens[ids_in([batch])].max()
    padded = vlmpack.Loader(pictures, 400, strategy="pad-max", batch_size=4)
    assert {batch["input_ids"].shape for batch in padded} == {(4, 400)}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("padding", [None, "max_tokens", "none"])
@torch.no_grad()
def test_a_packed_sample_gets_the_logits_it_gets_alone(data, attention, padding):
    network = model().eval()
    network.set_attn_implementation(attention)
    batch = next(iter(vlmpack.Loader(data, 600, batch_size=2, padding=padding)))

    def worst_difference(arguments):
        worst = 0.0
        for logits, ids in zip(network(**arguments).logits, batch.sample_ids, strict=True):
            alone = torch.cat([network(**data.sample(i)).logits[0] for i in ids])
            worst = max(worst, (logits[: len(alone)] - alone).abs().max().item())
        return worst

    assert worst_difference(batch) < 1e-3
    assert worst_difference({**batch, "attention_mask": torch.ones_like(batch["input_ids"])}) > 1e-2


def test_num_label_tokens_counts_the_whole_step_on_all_ranks(data):
    batches = [batch for loader in all_ranks(data, 2, grad_accum=3) for batch in loader]
    for batch in batches:
        mates = [other for other in batches if other.step == batch.step]
        assert batch.num_label_tokens == sum(int((b["labels"] != -100).sum()) for b in mates)
        assert batch.ends_step == (batch.index % 3 == 2)


def test_the_order_depends_on_the_seed_and_epoch_and_not_on_workers(data):
    def order(epoch=0, **settings):
        loader = vlmpack.Loader(data, **BUDGETS, **settings)
        loader.set_epoch(epoch)
        return ids_in(loader)

    assert order(num_workers=0) == order(num_workers=3)
    assert order() != order(seed=1)
    assert order() != order(epoch=1)


def test_samples_over_a_budget_are_listed_and_warned_of(data):
    with pytest.warns(vlmpack.VlmpackWarning, match="loader.skipped"):
        loader = vlmpack.Loader(data, 400, max_sample_images=5)
    over = [i for i in data.ids if data.index.images[i] > 5]
    assert [entry.id for entry in loader.skipped] == over
    assert "max_sample_images=5" in loader.skipped[0].reason
    assert sorted(ids_in(loader) + over) == list(data.ids)


def test_every_batch_runs_the_vision_tower_with_a_finite_loss():
    data = dataset(7, images=(0, 0, 0, 1))
    network = model()
    batches = [batch for loader in all_ranks(data, 8) for batch in loader]
    assert any(batch.sample_ids == [[]] for batch in batches)
    for batch in batches:
        network.zero_grad()
        loss = network(**batch).loss
        loss.backward()
        assert loss.isfinite()
        assert (loss == 0) == (batch.sample_ids == [[]])
        assert all(weight.grad.isfinite().all() for weight in network.parameters())


def test_data_without_images_gets_no_dummy_image():
    assert all("pixel_values" not in b for b in vlmpack.Loader(dataset(5, images=(0,)), 400))


@pytest.fixture
def truncated(tmp_path):
    """Twelve samples, of which the image of number 7 has a sound header and no more."""
    path = write_llava(tmp_path, 12)
    (tmp_path / "7.jpg").write_bytes((tmp_path / "7.jpg").read_bytes()[:900])
    return vlmpack.load(path, processor())


@pytest.mark.parametrize("num_workers", [0, 2])
def test_an_unreadable_image_stops_the_loop_with_its_name(truncated, num_workers):
    with pytest.raises(vlmpack.BadRecordError, match=r"line 8: .*7\.jpg.*on_error"):
        list(vlmpack.Loader(truncated, 300, num_workers=num_workers))
    assert not own_threads()


def test_or_is_logged_and_left_out_with_the_steps_unchanged(truncated, caplog):
    loader = vlmpack.Loader(truncated, 300, strategy="pad", on_error="skip")
    with caplog.at_level(logging.WARNING, "vlmpack"):
        batches = list(loader)
    assert len(batches) == len(loader) == 12
    assert sorted(ids_in(batches)) == [i for i in range(12) if i != 7]
    assert all("pixel_values" in batch for batch in batches)
    assert [entry.id for entry in loader.skipped] == [7]
    assert "7.jpg" in caplog.text


def test_an_image_replaced_mid_run_is_caught(tmp_path):
    data = vlmpack.load(write_llava(tmp_path, 3), processor())
    (tmp_path / "1.jpg").write_bytes(image_bytes(0, (65, 48), "JPEG"))
    with pytest.raises(vlmpack.BadRecordError, match="65x48, but was 64x48"):
        list(vlmpack.Loader(data, 400))


def test_leaving_the_loop_early_leaves_no_thread(data):
    loader = vlmpack.Loader(data, **BUDGETS)
    for _ in loader:
        assert own_threads()
        break
    assert not own_threads()
    held = iter(loader)
    next(held)
    loader.close()
    assert not own_threads()
    assert sorted(ids_in(loader)) == list(data.ids)


def test_workers_stay_a_bounded_way_ahead(data, monkeypatch):
    read = []
    original = loader_module.read_undecoded
    monkeypatch.setattr(
        loader_module, "read_undecoded", lambda *a, **k: read.append(a) or original(*a, **k)
    )
    loader = vlmpack.Loader(data, 400, strategy="pad", prefetch=3)
    for consumed, _ in enumerate(loader, 1):
        assert len(read) <= consumed + 3
    assert len(read) == 50


def test_a_transform_is_seeded_by_sample_and_epoch():
    def speckle(image, generator):
        return Image.new("RGB", image.size, tuple(generator.integers(0, 256, 3).tolist()))

    def colours(epoch, **settings):
        loader = vlmpack.Loader(data, 400, strategy="pad", transform=speckle, **settings)
        loader.set_epoch(epoch)
        return {b.sample_ids[0][0]: b["pixel_values"].mean().item() for b in loader}

    data = dataset(6, images=(1,))
    assert colours(0) == colours(0, num_workers=0, shuffle=False)
    assert len({*colours(0).values(), *colours(1).values()}) == 12


def test_a_transform_that_changes_the_size_is_refused(data):
    loader = vlmpack.Loader(data, 400, transform=lambda image, _: ImageOps.expand(image, 2))
    with pytest.raises(vlmpack.SettingsError, match="same size"):
        list(loader)


def test_uint8_pixels_are_normalised_by_to(data):
    floats, small = (next(iter(vlmpack.Loader(data, 400, uint8=u))) for u in (False, True))
    assert small["pixel_values"].dtype == torch.uint8
    moved = small.to("cpu").to("cpu")
    torch.testing.assert_close(moved["pixel_values"], floats["pixel_values"])
    assert moved.sample_ids == floats.sample_ids
    halved = small.to("cpu", torch.bfloat16)
    assert (halved["pixel_values"].dtype, halved["labels"].dtype) == (torch.bfloat16, torch.int64)


def test_stats_count_what_was_delivered(data):
    loader = vlmpack.Loader(data, **BUDGETS, padding="max_tokens")
    list(loader)
    stats = loader.stats()
    assert (stats.batches, stats.samples) == (len(loader), 50)
    assert stats.padding == pytest.approx(1 - data.index.tokens.sum() / (400 * len(loader)))
    assert set(stats.stage_seconds) == {"read and decode", "resize and collate"}
    assert "Waited for data" in str(stats)


def test_elapsed_time_holds_every_step_and_blocked_time_none(data, monkeypatch):
    now = 0.0
    monkeypatch.setattr("vlmpack.loading.stats.perf_counter", lambda: now)
    loader = vlmpack.Loader(data, **BUDGETS)
    for _ in loader:
        now += 1
    assert (loader.stats().elapsed_seconds, loader.stats().blocked_seconds) == (len(loader), 0)


def test_a_step_and_its_samples_can_be_looked_up_both_ways(data):
    loaders = all_ranks(data, 2, grad_accum=2)
    seen = [(i, b.step, loader.rank) for loader in loaders for b in loader for i in ids_in([b])]
    assert loaders[0].samples_in_step(1) == sorted(i for i, step, _ in seen if step == 1)
    for sample_id, step, rank in seen:
        assert [(p.step, p.rank) for p in loaders[0].locate(sample_id)] == [(step, rank)]


def test_the_rank_comes_from_torchrun_s_variables(data, monkeypatch):
    expected = ids_in(vlmpack.Loader(data, **BUDGETS, rank=2, world_size=3))
    monkeypatch.setenv("WORLD_SIZE", "3")
    for name in ("lightning", "pytorch_lightning"):  # whose launcher sets no RANK
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(vlmpack.SettingsError, match="RANK=None"):
        vlmpack.Loader(data, **BUDGETS)
    monkeypatch.setenv("RANK", "2")
    assert ids_in(vlmpack.Loader(data, **BUDGETS)) == expected
    assert sorted(ids_in(vlmpack.Loader(data, **BUDGETS, world_size=1))) == list(data.ids)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"world_size": 4}, "Give both"),
        ({"rank": 4, "world_size": 4}, "rank=4"),
        ({"max_tokens": 5}, "raise max_tokens"),
        ({"strategy": "best"}, "no strategy"),
        ({"num_workers": -1}, "num_workers"),
        ({"padding": "left"}, "padding"),
        ({"pin_memroy": True}, "pin_memory"),
    ],
)
def test_unusable_settings_are_refused_at_once(data, settings, message):
    with pytest.raises(vlmpack.SettingsError, match=message):
        vlmpack.Loader(data, **BUDGETS | settings)


def test_an_epoch_leaves_global_generators_alone(data):
    before = torch.get_rng_state(), np.random.get_state()[1].copy()  # noqa: NPY002
    list(vlmpack.Loader(data, **BUDGETS))
    assert torch.get_rng_state().equal(before[0])
    assert np.array_equal(np.random.get_state()[1], before[1])  # noqa: NPY002
