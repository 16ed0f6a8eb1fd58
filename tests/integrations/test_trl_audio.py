"""TRL's kinds of data with recordings, which TRL itself would leave out."""

from pathlib import Path

import datasets
import pyarrow as pa
import pytest
import trl
from support import tiny
from support.recordings import write

import vlmpack


def turn(role, *parts):
    return {"role": role, "content": list(parts)}


def text(words):
    return {"type": "text", "text": words}


def trained(kind, data, folder, resume=None, **arguments):
    processor, model = tiny.build("qwen2-audio")
    arguments = {"max_steps": 1, "save_strategy": "no", "report_to": []} | arguments
    config = getattr(trl, f"{kind}Config")(
        folder, per_device_train_batch_size=2, use_cpu=True, bf16=False, **arguments
    )
    batches = []
    trainer = getattr(vlmpack, f"{kind}Trainer")(
        model,
        args=config,
        train_dataset=data,
        processing_class=processor,
        on_batch=lambda batch, split: batches.append(batch),
        **{"ref_model": tiny.build("qwen2-audio")[1]} if kind == "DPO" else {},
    )
    before = model.model.audio_tower.conv1.weight.clone()
    trainer.train(resume)
    assert not before.equal(model.model.audio_tower.conv1.weight)
    return batches


@pytest.fixture
def clips(tmp_path):
    return [write(tmp_path / f"{n}.flac", 8000, seed=n) for n in range(4)]


def test_a_column_of_audio_is_trained_on_with_trls_labels(tmp_path, clips):
    chat = [turn("user", {"type": "audio"}, text("what")), turn("assistant", text("red"))]
    stored = [{"bytes": Path(clip).read_bytes(), "path": "a.flac"} for clip in clips]
    data = datasets.Dataset(pa.table({"messages": [chat] * 4, "audio": stored}))
    data = data.cast_column("audio", datasets.Audio())
    every = trained("SFT", data, tmp_path, max_length=200)
    answers = trained("SFT", data, tmp_path, assistant_only_loss=True)
    for batches in (every, answers):
        assert sum(len(batch["input_features"]) for batch in batches) == 2
    assert sum(b.num_label_tokens for b in every) > 2 * sum(b.num_label_tokens for b in answers)
    streamed = trained("SFT", data.to_iterable_dataset(), tmp_path)
    assert sum(len(batch["input_features"]) for batch in streamed) == 2


def test_a_streamed_step_has_trls_examples_but_for_the_bad_ones(tmp_path, clips):
    rows = [{"audio": clip, "text": "red" * (at != 1)} for at, clip in enumerate(clips)]
    data = datasets.Dataset.from_list(rows).to_iterable_dataset()
    how = {"max_length": 200, "save_strategy": "steps", "save_steps": 1}
    with pytest.warns(vlmpack.VlmpackWarning, match="Left out 1"):
        first = trained("SFT", data, tmp_path, **how)
        second = trained("SFT", data, tmp_path, resume=True, max_steps=2, **how)
    for batches, ids in ((first, [0]), (second, [2, 3])):
        assert sorted(at for batch in batches for row in batch.sample_ids for at in row) == ids
    with pytest.warns(vlmpack.VlmpackWarning), pytest.raises(vlmpack.DataError, match="filter"):
        trained("SFT", data.map(lambda row: {"audio": "gone.wav"}), tmp_path)


def test_pairs_with_audio_in_their_prompts(tmp_path, clips):
    sides = {
        "chosen": [turn("assistant", text("red"))],
        "rejected": [turn("assistant", text("no"))],
    }
    pairs = [{"prompt": [turn("user", {"type": "audio", "audio": c})], **sides} for c in clips]
    for data in (table := datasets.Dataset.from_list(pairs), table.to_iterable_dataset()):
        assert sum(len(batch["input_features"]) for batch in trained("DPO", data, tmp_path)) == 2
