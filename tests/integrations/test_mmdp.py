import inspect
import threading
import traceback

import datasets
import pytest
import torch
from support import pairs, weighted
from support.data import model, processor, records
from support.tokenised import Counted, SelfDividing, ids_of, samples
from torch.utils.data import DataLoader

import vlmpack
from vlmpack import ConstantLengthDataset, DataError, SettingsError, VlmpackWarning

SAMPLES = samples(80)

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def packed(dataset=SAMPLES, **settings):
    return ConstantLengthDataset(dataset, **{"seq_length": 64, "num_of_sequences": 6} | settings)


def in_workers(rows, **settings):
    return DataLoader(rows, 3, num_workers=2, collate_fn=rows.collator(), **settings)


def assert_raises(loop, kind, message):
    with pytest.raises(kind, match=message) as caught:
        list(loop)
    traceback.clear_frames(caught.tb)  # lets a DataLoader end its workers now


def test_the_arguments_are_mmdps_in_its_order_and_there_is_no_len():
    parameters = list(inspect.signature(ConstantLengthDataset).parameters.values())
    assert [(each.name, each.default) for each in parameters[1:8]] == [
        ("infinite", False),
        ("max_sample_length", 1024),
        ("seq_length", 1024),
        ("num_of_sequences", 1024),
        ("queue_size", 2048),
        ("max_images_per_example", 4),
        ("max_images_per_knapsack", 18),
    ]
    with pytest.raises(TypeError):
        len(packed())


@pytest.mark.parametrize("wrap", [list, iter, SelfDividing])
def test_rows_hold_every_sample_once_whole_and_within_the_budgets(wrap):
    rows = list(packed(wrap(SAMPLES), max_images_per_knapsack=4))
    assert sorted(i for row in rows for i in row["sample_ids"]) == list(range(80))
    for row in rows:
        held = [SAMPLES[i] for i in row["sample_ids"]]
        for name in ("input_ids", "labels", "attention_mask"):
            pieces = row[name].tensor_split(row["boundaries"][1:-1])
            assert [piece.tolist() for piece in pieces] == [s[name].tolist() for s in held]
        assert list(map(id, row["images"])) == [id(image) for s in held for image in s["images"]]
        assert len(row["input_ids"]) == row["boundaries"][-1] <= 64 and len(row["images"]) <= 4


def test_carrying_keeps_small_windows_dense():
    many = samples(600)
    least = sum(len(sample["input_ids"]) for sample in many) / 64
    assert len(list(packed(many))) < 1.05 * least


@pytest.mark.parametrize(
    ("labels", "labels_shifted", "expected"),
    [
        ([5, 6, 7], None, [-100, 6, 7]),
        ([6, 7, 5], None, [6, 7, -100]),
        ([1, 2, 3], None, [-100, 2, -100]),
        ([1, 2, 3], False, [-100, 2, 3]),
        ([1, 2, 3], True, [1, 2, -100]),
    ],
)
def test_no_sample_predicts_the_next_in_either_convention(labels, labels_shifted, expected):
    sample = {"input_ids": torch.tensor([5, 6, 7]), "labels": torch.tensor(labels)}
    rows = packed([sample] * 2, labels_shifted=labels_shifted)
    assert rows.collator()(list(rows))["labels"][0].tolist() == expected * 2 + [-100] * 58
    assert sample["labels"].tolist() == labels


def test_padding_that_a_sample_brings_is_removed():
    sample = {"input_ids": [0, 5, 6, 0], "labels": [0, 5, 6, 0], "attention_mask": [0, 1, 1, 0]}
    (row,) = packed([sample | {"image": torch.zeros(3, 2, 2)}])
    assert (row["input_ids"].tolist(), row["labels"].tolist()) == ([5, 6], [-100, 6])
    assert len(row["images"]) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": [1]}, "one length"),
        ({"attention_mask": [1, 0, 1]}, "packed already"),
        ({"pixel_values": torch.zeros(1)}, "would be lost"),
        ({"pixel_values": torch.zeros(1), "images": []}, "would be lost"),
        ({"pixel_values_videos": torch.zeros(1)}, "video would be lost"),
        ({"rejected_input_ids": [1, 4]}, "rejected answer would be lost"),
    ],
)
def test_a_malformed_sample_is_named(change, message):
    with pytest.raises(DataError, match=f"sample 1: .*{message}"):
        list(packed([SAMPLES[0], {"input_ids": [1, 2, 3], "labels": [1, 2, 3]} | change]))


def test_pairs_and_weights_that_vlmpack_has_tokenised_are_refused():
    for data, message in ((pairs.data(1), "position_ids"), (weighted.data(), "loss weights")):
        with pytest.raises(DataError, match=f"sample 0: .*{message}"):
            list(ConstantLengthDataset([{**data.sample(0), "images": [torch.zeros(3, 2, 2)]}]))


def test_keys_that_are_not_passed_on_are_named_once():
    more = {"loss_scale": 2.0, "videos": ["a.mp4"], "audio": None, "pixel_values": None}
    with pytest.warns(VlmpackWarning, match="pass on 'loss_scale', 'videos'. ") as warned:
        list(packed([sample | more for sample in SAMPLES]))
    assert len(warned) == 1


@pytest.mark.parametrize("none", [None, []])
def test_an_image_is_kept_beside_an_empty_column_of_images(none):
    (row,) = packed([SAMPLES[0] | {"images": none, "image": torch.zeros(3, 2, 2)}])
    assert len(row["images"]) == 1


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("mask", ["additive", "none", "padding-only"])
def test_packed_equals_alone_unless_mmdps_mask_is_asked_for(attention, mask):
    data = vlmpack.load(records(6), processor())
    alone = [data.sample(i) for i in range(6)]
    network = model().eval()
    network.set_attn_implementation(attention)
    tokenised = [
        {
            "input_ids": sample["input_ids"],
            "labels": sample["labels"],
            "images": sample["pixel_values"].flatten(0, 1) if "pixel_values" in sample else [],
        }
        for sample in alone
    ]
    rows = ConstantLengthDataset(tokenised, seq_length=700, max_images_per_example=None)
    batch = rows.collator(mask)(list(rows))
    pixels = torch.stack([image for row in batch["images"] for image in row])[None]
    with torch.no_grad():
        output = network(**batch, pixel_values=pixels)
        differences = [
            (logits[start:end] - network(**alone[i]).logits[0]).abs().max()
            for logits, ids, edges in zip(
                output.logits, batch["sample_ids"], batch["boundaries"], strict=True
            )
            for i, start, end in zip(ids, edges, edges[1:], strict=False)
        ]
    assert len(differences) == 6 and output.loss.isfinite()
    assert (max(differences) < 1e-3) == (mask != "padding-only")


def test_a_batchs_images_share_one_buffer_and_keep_their_values():
    rows = list(packed())[:4]
    images = [image for row in packed().collator()(rows)["images"] for image in row]
    assert all(map(torch.equal, images, [image for row in rows for image in row["images"]]))
    assert len({image.untyped_storage().data_ptr() for image in images}) == 1 < len(images)


@pytest.mark.parametrize("count", [1, 7, 80])
def test_ranks_played_in_turn_get_equal_rows_and_fillers_have_an_image_but_no_loss(count):
    dataset = [sample for sample in samples(200) if sample["images"]][:count]
    ranks = [list(packed(dataset, rank=rank, world_size=3)) for rank in range(3)]
    assert len({len(rows) for rows in ranks}) == 1
    rows = [row for rank in ranks for row in rank]
    assert sorted(i for row in rows for i in row["sample_ids"]) == list(range(count))
    assert all(row["images"] for row in rows)
    assert all(row["sample_ids"] or (row["labels"] == -100).all() for row in rows)


def test_without_equal_steps_a_rank_reads_only_its_own_samples():
    dataset = Counted(SAMPLES)
    rows = list(packed(dataset, rank=1, world_size=4, equal_steps=False))
    assert sorted(dataset.read) == sorted(i for row in rows for i in row["sample_ids"])
    assert len(dataset.read) == 20


@pytest.mark.parametrize("kind", ["list", "self-dividing", "hub", "hub with one shard"])
def test_workers_lose_nothing_even_of_an_iterable_that_divides_itself(kind):
    plain = [{name: s[name].tolist() for name in ("input_ids", "labels")} for s in SAMPLES]
    dataset = {
        "list": lambda: SAMPLES,
        "self-dividing": lambda: SelfDividing(SAMPLES),
        "hub": lambda: datasets.Dataset.from_list(plain).to_iterable_dataset(3),
        "hub with one shard": lambda: datasets.Dataset.from_list(plain).to_iterable_dataset(),
    }[kind]()
    firsts = [
        int(tokens[start])
        for batch in in_workers(packed(dataset))
        for tokens, edges in zip(batch["input_ids"], batch["boundaries"], strict=True)
        for start in edges[:-1]
    ]
    assert sorted(firsts) == [int(sample["input_ids"][0]) for sample in SAMPLES]


def test_an_iterable_that_each_worker_shuffles_differently_is_refused():
    def shuffled():
        return [SAMPLES[i] for i in torch.randperm(80)]  # a DataLoader seeds each worker apart

    loader = in_workers(packed(shuffled), generator=torch.Generator().manual_seed(0))
    assert_raises(loader, SettingsError, "same records")


def test_persistent_workers_follow_set_epoch():
    rows = packed()
    loader, orders = in_workers(rows, persistent_workers=True), []
    for epoch in (0, 1, 0):
        rows.set_epoch(epoch)
        orders.append(ids_of(loader))
    assert orders[0] == orders[2] != orders[1]
    assert sorted(orders[1]) == list(range(80))


def test_what_workers_leave_out_is_listed_in_the_main_process_in_mmdps_words():
    rows = packed([*SAMPLES, None], max_sample_length=20, max_images_per_example=1)
    over = [i for i, s in enumerate(SAMPLES) if len(s["input_ids"]) > 20 or len(s["images"]) > 1]
    seen = ids_of(in_workers(rows))
    assert [note.id for note in rows.skipped] == [*over, 80]
    assert sorted(seen + over) == list(range(80))
    assert rows.skipped_counts == {"over budget": len(over), "no sample": 1}
    reasons = " ".join(note.reason for note in rows.skipped)
    assert "max_sample_length=20" in reasons and "max_images_per_example=1" in reasons
    with pytest.warns(VlmpackWarning, match="Left out"):
        list(rows)


def test_infinite_goes_through_whole_epochs_and_leaving_it_ends_the_thread():
    rows, seen = packed(infinite=True, queue_size=2), []
    for row in rows:
        seen += row["sample_ids"]
        if len(seen) >= 240:
            break
    assert all(sorted(seen[start : start + 80]) == list(range(80)) for start in (0, 80, 160))
    assert seen[:80] != seen[80:160] and rows.epoch >= 2
    assert not any(thread.name.startswith("vlmpack") for thread in threading.enumerate())


def test_infinite_with_nothing_usable_is_an_error_and_not_a_hang():
    with pytest.raises(DataError, match="no usable sample"):
        next(iter(packed(infinite=True, max_sample_length=1)))


def test_an_iterator_is_refused_where_it_would_be_read_twice():
    with pytest.raises(SettingsError, match="read again"):
        packed(iter(SAMPLES), infinite=True)
    rows = packed(iter(SAMPLES))
    list(rows)
    with pytest.raises(SettingsError, match="earlier pass"):
        list(rows)


def test_an_error_in_the_dataset_reaches_the_loop_through_workers():
    rows = packed(Counted(SAMPLES, fails_at=70))
    for loop in (rows, in_workers(rows)):
        assert_raises(loop, OSError, "sample 70 is unreadable")
