"""What a user would run without vlmpack, and the bare decoding that no loader can beat."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import simplejpeg
import torch
from torch.nn.functional import interpolate
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from torchvision import transforms
from workload import pil_image

SIDE, IMAGE_TOKENS = 256, 64


def labels_only_output_layer():
    """A context in which TRL's output layer scores only the labels, as it does on a GPU.

    On a CPU it scores every position, which would flatter vlmpack.
    """
    return mock.patch("trl.trainer.utils._use_triton", return_value=True)


class MmdpRecipe:
    """PIL decoding, Resize, ToTensor and chat templating for each sample."""

    def __init__(self, processor):
        self.tokenizer = processor.tokenizer
        self.image_text = processor.image_token * IMAGE_TOKENS
        self.transform = transforms.Compose(
            [transforms.Resize((SIDE, SIDE)), transforms.ToTensor()]
        )

    def __call__(self, batch):
        images = [self.transform(pil_image(data)) for _, encoded in batch for data in encoded]
        ids = [torch.tensor(self.token_ids(messages)) for messages, _ in batch]
        return len(batch), pad_sequence(ids, batch_first=True), images and torch.stack(images)

    def token_ids(self, messages):
        flat = [
            {
                "role": message["role"],
                "content": "".join(
                    part.get("text", self.image_text) for part in message["content"]
                ),
            }
            for message in messages
        ]
        return self.tokenizer.apply_chat_template(flat, return_dict=True)["input_ids"]


class ProcessorCall:
    """The usual collate function around a transformers processor."""

    def __init__(self, processor, *, sizes_only=False):
        self.processor = processor
        self.sizes_only = sizes_only

    def __call__(self, batch):
        texts = [self.processor.apply_chat_template(messages) for messages, _ in batch]
        images = [[pil_image(data) for data in encoded] for _, encoded in batch]
        inputs = self.processor(
            text=texts, images=images if any(images) else None, padding=True, return_tensors="pt"
        )
        return len(batch), inputs["attention_mask"].sum(1) if self.sizes_only else dict(inputs)


def dataloader_counts(chats, collate, workers, batch_size):
    loader = DataLoader(
        chats,
        batch_size,
        shuffle=True,
        generator=torch.Generator().manual_seed(0),
        num_workers=workers,
        persistent_workers=workers > 0,
        collate_fn=collate,
    )
    while True:
        for count, *_ in loader:
            yield count


def decode_and_resize(data):
    """libjpeg-turbo, or Pillow for other formats, then torch's uint8 antialiased resize."""
    is_jpeg = simplejpeg.is_jpeg(data)
    pixels = simplejpeg.decode_jpeg(data) if is_jpeg else np.array(pil_image(data))
    planes = torch.from_numpy(pixels).permute(2, 0, 1)[None]
    return interpolate(planes, (SIDE, SIDE), mode="bilinear", antialias=True)


def bare_counts(chats, workers):
    def work(some):
        for _, encoded in some:
            for data in encoded:
                decode_and_resize(data)
        return len(some)

    shuffled = [chats[i] for i in np.random.default_rng(0).permutation(len(chats))]
    pieces = [shuffled[start : start + 16] for start in range(0, len(chats), 16)]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(workers) as pool:
            while True:
                yield from pool.map(work, pieces)
    finally:
        torch.set_num_threads(threads)
