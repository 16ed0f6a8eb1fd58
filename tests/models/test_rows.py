"""Samples laid end to end in rows: their positions, labels and boundaries."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from support import chats

from vlmpack.errors import DataError
from vlmpack.models import CollateOptions, Encoded, FixedImageProcessor, Item, family_for
from vlmpack.models.row_tensors import RowSample, assemble_rows

ROWS = [[RowSample([5, 6, 7], [1, 1, 1]), RowSample(torch.tensor([8, 9]), np.ones(2))], []]


def plain(ids):
    ones = np.ones(len(ids), np.int32)
    return Encoded(
        ids=np.array(ids), repeats=ones, scored=ones > 0, weights=ones, images=0, image_tokens=0
    )


def test_samples_lie_end_to_end_with_padding_last():
    rows = assemble_rows(ROWS, pad_id=1, length=7)
    assert rows.input_ids.tolist() == [[5, 6, 7, 8, 9, 1, 1], [1] * 7]
    assert rows.position_ids.tolist() == [[0, 1, 2, 0, 1, 0, 1], list(range(7))]
    assert rows.boundaries == [[0, 3, 5], [0]]
    assert rows.cu_seq_lens.tolist() == [0, 3, 5, 7, 14]


def test_no_sample_predicts_the_next(kits):
    assert assemble_rows(ROWS, pad_id=1).labels[0].tolist() == [-100, 6, 7, -100, 9]
    family = family_for(FixedImageProcessor(kits("text").processor, shift_labels=True))
    items = [Item(encoded=plain(ids)) for ids in ([4, 5, 6], [7, 8])]
    assert chats.collate(family, [items])["labels"][0].tolist() == [5, 6, -100, 8, -100]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(1, 9), max_size=4), min_size=1, max_size=3))
def test_segments_are_the_samples_and_then_short_padding(lengths):
    samples = [[RowSample([2] * n, [1] * n) for n in row] for row in lengths]
    segments = np.diff(assemble_rows(samples, pad_id=0, length=300).cu_seq_lens)
    assert segments.tolist() == [n for row in lengths for n in (*row, 256, 44 - sum(row))]


def test_positions_go_on_from_a_segments_parent():
    tree = RowSample([2] * 9, [1] * 9, forks=[(3, 0), (5, 1), (7, 0)])
    rows = assemble_rows([[RowSample([5, 6], [1, 1]), tree]], pad_id=0, length=12)
    assert rows.segments == [[(0, 2, None), (2, 5, None), (5, 7, 1), (7, 9, 2), (9, 11, 1)]]
    assert rows.position_ids.tolist() == [[0, 1, 0, 1, 2, 3, 4, 5, 6, 3, 4, 0]]
    assert rows.weights.tolist() == [[0, 1, 0, 1, 1, 0, 1, 0, 1, 0, 1, 0]]
    assert rows.boundaries == [[0, 2, 11]]


def test_a_row_is_never_cut_short():
    assert assemble_rows(ROWS, pad_id=0, length=4).input_ids.shape[1] == 5


@pytest.mark.parametrize("sample", [([], []), ([1, 2], [1]), ([[1]], [[1]])])
def test_a_misshapen_sample_is_refused(sample):
    with pytest.raises(DataError, match="shapes are"):
        assemble_rows([[RowSample(*sample)]], pad_id=0)


@pytest.mark.parametrize("name", ["text", "qwen2-vl", "gemma3"])
def test_varlen_arguments_are_what_flash_attention_takes(kits, name):
    family = kits(name).family
    items = chats.items(family, chats.conversations(images=name != "text"))
    a, b, c, d = (item.encoded.tokens for item in items)
    rows = [items[:3], items[3:]]
    assert "cu_seq_lens_q" not in chats.collate(family, rows)
    for options, expected in [
        (CollateOptions(varlen=True), [a, b, c, d, a + b + c - d]),
        (CollateOptions(padding_free=True), [a, b, c, d]),
    ]:
        batch = chats.collate(family, rows, options=options)
        for side in "qk":
            assert batch[f"cu_seq_lens_{side}"].dtype == torch.int32
            assert batch[f"cu_seq_lens_{side}"].tolist() == np.cumsum([0, *expected]).tolist()
            assert batch[f"max_length_{side}"] == max(expected)
