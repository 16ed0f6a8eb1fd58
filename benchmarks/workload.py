"""What the benchmarks share: repeated data, processors, baselines' input, and a stopwatch."""

import argparse
import io
import os
import platform
import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import transformers
from PIL import Image

import vlmpack
from vlmpack.sources import ReadOptions, open_source

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def argument_parser(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("data", type=Path, help="a data file in any layout that vlmpack reads")
    parser.add_argument("--samples", type=int, default=3000, help="repeat the file to this many")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=6, help="the length of one run")
    parser.add_argument("--runs", type=int, default=3, help="runs to take the median of")
    return parser


def hardware():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, {os.cpu_count()} cores"


def samples_of(path):
    scans = (shard.scan() for shard in open_source(path, ReadOptions()))
    return [sample for scan in scans for _, sample in scan if isinstance(sample, vlmpack.Sample)]


@contextmanager
def repeated(path, samples):
    """Arguments for `vlmpack.load` that give the file over and over, with an empty cache."""
    copies = -(-samples // len(samples_of(path)))
    with tempfile.TemporaryDirectory() as folder:
        links = [Path(folder, f"{number:05}-{path.name}") for number in range(copies)]
        for link in links:
            link.symlink_to(path.resolve())
        os.environ["VLMPACK_CACHE"] = str(Path(folder, "cache"))
        yield {"source": list(map(str, links)), "image_root": path.resolve().parent}


def chats(path, samples):
    """(messages, encoded images) pairs, all in memory, which favours the baselines."""
    found = []
    for sample in samples_of(path):
        messages = [
            {
                "role": turn.role,
                "content": [
                    {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
                    for part in turn.parts
                ],
            }
            for turn in sample.turns
        ]
        found.append((messages, [ref.data or Path(ref.path).read_bytes() for ref in sample.images]))
    return found * -(-samples // len(found))


def pil_image(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def smolvlm(*, tiled):
    return transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=tiled)


def qwen(tokenizer=None):
    """Qwen2.5-VL's processor classes at their defaults, around SmolLM2's tokenizer or another."""
    tokenizer = tokenizer or transformers.AutoTokenizer.from_pretrained(SMOLLM)
    vision = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer.add_tokens(vision, special_tokens=True)
    return transformers.Qwen2_5_VLProcessor(
        transformers.Qwen2VLImageProcessor(),
        tokenizer,
        transformers.Qwen2VLVideoProcessor(),
        chat_template=QWEN_TEMPLATE,
    )


def loader_counts(loader):
    """The number of samples in each batch, epoch after epoch."""
    while True:
        for batch in loader:
            yield sum(map(len, batch.sample_ids))
        loader.set_epoch(loader.epoch + 1)


def rate(counts, seconds):
    """Samples a second from a generator of batch sizes, not counting its start-up."""
    next(counts)
    start, total = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        total += next(counts)
    counts.close()
    return total / elapsed


def median_rates(contenders, seconds, runs):
    """Each contender makes a fresh generator of batch sizes. They take turns, to share noise."""
    rates = {name: [] for name in contenders}
    for _ in range(runs):
        for name, start in contenders.items():
            rates[name].append(rate(start(), seconds))
    return {name: statistics.median(found) for name, found in rates.items()}
