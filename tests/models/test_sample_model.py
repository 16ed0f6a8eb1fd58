"""Media kinds, loss weights and segments, from a Sample through the index to a Batch."""

import pickle
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from support import chats, kits as measured, tiny
from support.data import processor

import vlmpack
from vlmpack import Batch, Turn
from vlmpack.batch import sample_lengths_in
from vlmpack.index.indexed_shard import IndexedShard
from vlmpack.index.table import Measurement, to_table
from vlmpack.models import CollateOptions, Encoded, EncodeOptions, Family, ImageLayout
from vlmpack.models.adapters import MediaAdapter
from vlmpack.models.collator import Collator
from vlmpack.models.encoding.samples import DecodedPart
from vlmpack.sample import SIZE_TYPES, ImageSize, MediaRef, Segment
from vlmpack.sources import Locator


def test_trainable_is_a_weight_of_0_or_1():
    on = Turn(role="assistant", parts=("A",))
    off = Turn(role="assistant", parts=("A",), trainable=False)
    assert (on.weight, on.trainable, off.weight, off.trainable) == (1, True, 0, False)
    assert replace(on, trainable=False) == replace(on, weight=0) == off
    assert replace(off, trainable=True) == on
    assert not replace(off, parts=("B",)).trainable
    assert pickle.loads(pickle.dumps(off)) == off


@pytest.mark.parametrize("weight", [-1, float("inf"), float("nan"), "1", None])
def test_a_turn_refuses_what_is_no_weight(weight):
    with pytest.raises(vlmpack.BadRecordError, match="Use a number of 0 or more"):
        Turn(role="assistant", parts=("A",), weight=weight)


@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_a_turns_weight_reaches_the_batch(train_on):
    first = (chats.turn("user", "Left?"), Turn(role="assistant", parts=("red",), weight=0))
    sample = chats.chat(*first, *chats.ask("Right?", answer="blue").turns)
    data = vlmpack.load([sample], processor(), train_on=train_on)
    batch = data.sample(0)
    trained = data.family.tokenizer.decode(batch["input_ids"][batch.weights == 1])
    assert "blue" in trained
    assert "red" not in trained
    assert batch.weights.sum() == batch.num_label_tokens == data.index.label_tokens[0]


_RUNS = st.tuples(st.sampled_from([1, 1, 64]), st.sampled_from([0, 1, 0.1]))


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.lists(_RUNS, min_size=1, max_size=9), min_size=1, max_size=3))
def test_the_index_gives_back_what_it_stored(samples):
    lines = [Measurement(locator=Locator(0, 0, 0), cause="bad", detail="\ud800")]
    for at, runs in enumerate(samples, 1):
        repeats, weights = zip(*runs, strict=True)
        encoded = Encoded(
            ids=np.arange(len(runs), dtype=np.int32),
            repeats=np.array(repeats, np.int32),
            scored=np.array(weights) > 0,
            weights=np.array(weights, np.float32),
            forks=tuple((start, start // 2) for start in range(1, len(runs), 3)),
            images=at,
            image_tokens=64 * at,
        )
        sizes = [ImageSize(at, side) for side in range(at - 1)]
        lines.append(Measurement(locator=Locator(at, 2, 3), encoded=encoded, media_sizes=sizes))
    stored = IndexedShard(None, None, to_table(lines)).lines
    assert stored.encoded(0).tokens == 0
    for at, line in enumerate(lines[1:], 1):
        assert stored.locator(at) == line.locator
        assert stored.media_sizes(at) == line.media_sizes
        for name in Encoded.__dataclass_fields__:
            assert np.array_equal(getattr(stored.encoded(at), name), getattr(line.encoded, name))


@pytest.mark.parametrize("padding", ["max_tokens", "none"])
def test_segments_and_weights_describe_a_batch_and_are_not_arguments(padding):
    batch = measured.batch("idefics3", rows=2, padding=padding)
    data = measured.data("idefics3")
    for row, (ids, segments) in enumerate(zip(batch.sample_ids, batch.segments, strict=True)):
        assert batch.sample_lengths[row] == data.index.tokens[ids].tolist()
        for sample_id, (start, end, parent) in zip(ids, segments, strict=True):
            assert batch["input_ids"][row, start:end].equal(data.sample(sample_id)["input_ids"][0])
            assert parent is None
    assert batch.weights.equal((batch["labels"] != -100).float())
    assert not {"weights", "segments"} & set(batch)
    moved = batch.to("meta", torch.bfloat16)
    assert moved["pixel_values"].dtype == torch.bfloat16
    assert (moved.weights.dtype, moved.weights.device.type) == (torch.float32, "meta")
    assert moved.segments == batch.segments


def test_weights_are_shifted_with_the_labels_and_a_dummy_image_is_no_segment(kits):
    family = vlmpack.family_for(vlmpack.FixedImageProcessor(kits("text").processor, 8, 6, True))
    (item,) = chats.items(family, [chats.ask("Why?")])
    options = CollateOptions(dummy_image=True)
    batch = Collator(family, options).batch([[([7], item)], []])
    assert batch.segments == [[Segment(0, item.encoded.tokens)], []]
    assert batch.weights.equal((batch["labels"] != -100).float())


def test_sample_lengths_and_segments_agree():
    batch = Batch(
        arguments={}, sample_ids=[[4, 9], []], sample_lengths=[[3, 2], []], num_label_tokens=1
    )
    assert batch.segments == [[Segment(0, 3), Segment(3, 5)], []]
    assert replace(batch, sample_lengths=[[5], []]).segments == [[Segment(0, 5)], []]
    tree = [Segment(0, 3), Segment(3, 5, parent=0), Segment(5, 6, parent=0)]
    assert sample_lengths_in(tree) == [5, 4]
    assert replace(batch, sample_lengths=[[5, 4]], segments=[tree]).to("cpu").segments == [tree]


@dataclass(frozen=True, kw_only=True)
class SoundRef(MediaRef):
    kind: ClassVar[str] = "sound"


class SoundLayout(ImageLayout):
    kind = "sound"


class SoundSize(NamedTuple):
    seconds: int


class ListeningFamily(Family):
    def layout(self, size, *, alone):
        return ImageLayout(parts=(2,))

    def image_arguments(self, samples, options):
        return {"images": [[picture.size for picture in sample] for sample in samples]}

    def media_adapters(self):
        sound = MediaAdapter(
            token="<sound>",
            placeholder="<sound>",
            layout=lambda size, alone: SoundLayout(parts=(size.seconds,)),
            arguments=lambda samples, options: {"sounds": [len(sample) for sample in samples]},
            dummy=None,
        )
        return super().media_adapters() | {"sound": sound}


def test_each_kind_of_media_goes_to_its_own_adapter(kits, monkeypatch):
    monkeypatch.setitem(SIZE_TYPES, "sound", SoundSize)
    tokenizer = tiny.build("text")[0]
    tokenizer.add_tokens(["<picture>", "<sound>"], special_tokens=True)
    family = ListeningFamily(tokenizer, EncodeOptions(), image_token="<picture>")
    sample = chats.ask(SoundRef(name="a"), chats.image(4, 6), SoundRef(name="b"), "<sound>?")
    sizes = [SoundSize(3), ImageSize(4, 6), SoundSize(1)]
    (encoded,) = family.encoder.encode([sample], [sizes])
    arrays = np.zeros(3), np.asarray(sample.images[0].pil), np.zeros(1)
    media = list(map(DecodedPart, ["sound", "image", "sound"], arrays, sizes))
    batch = chats.collate(family, [[family.encoder.item(encoded, media)]])
    sound, picture = tokenizer.convert_tokens_to_ids(["<sound>", "<picture>"])
    found = [i for i in batch["input_ids"][0].tolist() if i in (sound, picture)]
    assert found == [sound] * 3 + [picture] * 2 + [sound]
    assert (batch["images"], batch["sounds"]) == ([[(4, 6)]], [2])

    (refused,) = kits("idefics3").family.encoder.encode([sample], [sizes])
    assert "gives this model no sound" in str(refused)
