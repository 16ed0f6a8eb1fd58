"""Every trainer gets its pixels as bytes, however it was given its data."""

import pytest
import torch
from support.data import dataset, model, processor, records
from transformers import TrainingArguments

import vlmpack


@pytest.mark.parametrize(
    "given", ["data", "max_tokens", "stock attention", "loader", "stream", "off"]
)
def test_pixels_stay_bytes_until_the_trainer_moves_them(given, tmp_path):
    data, keywords = {
        "data": lambda: (dataset(6), {}),
        "max_tokens": lambda: (dataset(6), {"max_tokens": 600}),
        "stock attention": lambda: (dataset(6), {"packed_attention": False}),
        "loader": lambda: (vlmpack.Loader(dataset(6), 600), {}),
        "stream": lambda: (vlmpack.stream(records(6), processor(), 600), {}),
        "off": lambda: (vlmpack.Loader(dataset(6), 600, uint8=False), {}),
    }[given]()
    args = TrainingArguments(tmp_path, per_device_train_batch_size=1, max_steps=1, report_to=[])
    trainer = vlmpack.Trainer(model(), args, train_dataset=data, **keywords)
    batches = trainer.get_train_dataloader()
    own = next(iter(batches.loader))["pixel_values"]  # the user's own look at the data
    small = next(iter(batches.loader._trainers_pass()))
    assert small["pixel_values"].dtype == (torch.float32 if given == "off" else torch.uint8)
    assert own.dtype == torch.float32 and torch.equal(small.to("cpu")["pixel_values"], own)
    assert trainer.train().training_loss > 0
