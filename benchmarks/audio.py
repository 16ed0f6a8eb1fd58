"""Measuring and loading audio, beside a DataLoader that decodes and calls the processor.

The baseline reads with transformers' `load_audio`, which needs soundfile and soxr. Without `data`,
the recordings are generated: 2 to 20 s each, as in LibriSpeech. A folder's recordings get made-up
transcripts, and those over 30 s are left out.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
import warnings
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import soundfile
import torch
import transformers
from transformers.audio_utils import load_audio
from workload import SMOLLM, hardware, loader_counts, median_rates

import vlmpack
from vlmpack.data.load import measurer_for
from vlmpack.data.reading import read_item
from vlmpack.models.collator import Collator
from vlmpack.sources import open_source

FORMS = {"wav": ("wav", 16000), "flac": ("flac", 16000), "mp3": ("mp3", 48000)}
WORDS = "it was the first of many small things that she had meant to say to him before noon".split()  # noqa: SIM905
BATCH = 8


def processor_named(name):
    """The released checkpoints' classes and sizes, around SmolLM2's tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    if name == "qwen2-audio":
        tokenizer.add_tokens(["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"], special_tokens=True)
        return transformers.Qwen2AudioProcessor(
            transformers.WhisperFeatureExtractor(128), tokenizer
        )
    marks = {
        f"{each}_token": f"<|{each}|>" for each in ("image", "boi", "eoi", "audio", "boa", "eoa")
    }
    template = (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% for part in message.content %}"
        "{{ part.text if part.type == 'text' else '<|' + part.type + '|>' }}{% endfor %}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    return transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(),
        transformers.AutoTokenizer.from_pretrained(SMOLLM, extra_special_tokens=marks),
        transformers.Gemma4VideoProcessor(),
        chat_template=template,
    )


def generated(folder, form, count):
    """Noise in syllables, which FLAC compresses about as far as it does speech."""
    random, (extension, rate) = np.random.default_rng(0), FORMS[form]
    for number in range(count):
        seconds = np.arange(int(rate * random.uniform(2, 20))) / rate
        noise = np.convolve(random.normal(size=len(seconds)), np.hanning(9), "same")
        soundfile.write(
            path := folder / f"{number}.{extension}", noise * np.sin(9 * seconds) / 30, rate
        )
        yield path


def records_of(paths, count):
    """The files over and over, each under a new name, so that none is measured from memory."""
    random = np.random.default_rng(0)
    timed = [(path, s) for path in paths if 0.1 < (s := soundfile.info(path).duration) <= 30]
    for number, (path, seconds) in enumerate(islice(cycle(timed), count)):
        words = " ".join(random.choice(WORDS, 1 + int(2.7 * seconds)))
        yield path, {"audio": f"{number}{path.suffix}", "question": "Transcribe.", "answer": words}


class Stock(torch.utils.data.Dataset):
    def __init__(self, processor, records, folder):
        self.processor, self.records, self.folder = processor, records, folder

    def __len__(self):
        return 1 << 20

    def __getitem__(self, at):
        record = self.records[at % len(self.records)]
        asked = [{"type": "audio", "audio": "."}, {"type": "text", "text": record["question"]}]
        messages = [
            {"role": "user", "content": asked},
            {"role": "assistant", "content": [{"type": "text", "text": record["answer"]}]},
        ]
        text = self.processor.apply_chat_template(messages, tokenize=False)
        return text, load_audio(str(self.folder / record["audio"]), backend="soundfile")

    def collate(self, examples):
        texts, clips = map(list, zip(*examples, strict=True))
        how = {"sampling_rate": 16000, "padding": True, "return_tensors": "pt"}
        return dict(self.processor(text=texts, audio=clips, **how))

    def counts(self, workers, batch_size):
        how = {"num_workers": workers, "collate_fn": self.collate}
        for batch in torch.utils.data.DataLoader(self, batch_size, **how):
            yield len(batch["input_ids"])


def cpu_seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def measuring_ratio(source, processor, stock, runs):
    """All that `load` does for a record, beside the DataLoader's work, by CPU time on one core."""
    measurer = measurer_for(processor, {})
    (shard,) = open_source(source, measurer.options)
    ours, theirs, few = [], [], range(min(50, len(stock.records)))
    for _ in range(runs + 1):
        vars(measurer).pop("_headers", None)
        ours.append(cpu_seconds(lambda: measurer.table(shard.scan())) / len(stock.records))
        theirs.append(cpu_seconds(lambda: [stock.collate([stock[at]]) for at in few]) / len(few))
    return statistics.median(theirs[1:]) / statistics.median(ours[1:])


def run(flags, name, label, paths, folder):
    processor, records = processor_named(name), []
    for path, record in records_of(paths, flags.samples):
        (folder / record["audio"]).symlink_to(path.resolve())
        records.append(record)
    (source := folder / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    os.environ["VLMPACK_CACHE"] = str(folder / "cache")
    data, stock = (
        vlmpack.load(source, processor, on_error="raise"),
        Stock(processor, records, folder),
    )
    apart = []
    for at in range(3):
        found = Collator(data.family).collate([[read_item(data.index, at)]])
        expected = stock.collate([stock[at]])
        assert torch.equal(found["input_ids"], expected["input_ids"]), records[at]
        apart.append(float((found["input_features"] - expected["input_features"]).abs().mean()))
    contenders = {
        "DataLoader": lambda: stock.counts(flags.workers, BATCH),
        "DataLoader, one by one": lambda: stock.counts(flags.workers, 1),
        "loading": lambda: loader_counts(
            vlmpack.Loader(data, 2048, num_workers=flags.workers, share_prefix=False)
        ),
    }
    rates = median_rates(contenders, flags.seconds, flags.runs)
    theirs = max(rates["DataLoader"], rates["DataLoader, one by one"])
    measuring = measuring_ratio(source, processor, stock, flags.runs)
    print(
        f"{name:12} {label:5} measuring {measuring:.1f}x;"
        f" loading {rates['loading']:.0f} against {theirs:.0f} a second, "
        f"{rates['loading'] / theirs:.2f}x; ids equal, features {statistics.mean(apart):.1e} apart"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="a folder of recordings")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=["wav", "flac"])
    parser.add_argument("--models", nargs="+", default=["qwen2-audio", "gemma4"])
    parser.add_argument("--samples", type=int, default=1000, help="repeat the files to this many")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.2, help="the length of one run")
    parser.add_argument("--runs", type=int, default=3, help="runs to take the median of")
    flags = parser.parse_args()
    warnings.simplefilter("ignore", vlmpack.VlmpackWarning)
    torch.set_num_threads(1)  # as in a DataLoader's workers
    print(hardware())
    with tempfile.TemporaryDirectory() as top:
        if flags.data:
            found = sorted(flags.data.rglob("*"))
            sets = {"given": [p for p in found if p.suffix in (".wav", ".flac", ".mp3", ".ogg")]}
        else:
            sets = {form: list(generated(Path(top), form, 100)) for form in flags.forms}
        for name in flags.models:
            for label, paths in sets.items():
                run(flags, name, label, paths, Path(tempfile.mkdtemp(dir=top)))


if __name__ == "__main__":
    main()
