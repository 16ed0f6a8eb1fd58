"""Measuring and loading video, beside transformers' PyAV reader with the processor.

`--long MINUTES` replaces the data's clips with one generated video of that length.
"""

import json
import os
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import av
import numpy as np
import torch
import transformers
from transformers.video_utils import read_video_pyav
from workload import (
    QWEN_TEMPLATE,
    argument_parser,
    hardware,
    loader_counts,
    median_rates,
    qwen,
    samples_of,
)

import vlmpack
from vlmpack.data.reading import read_item
from vlmpack.models.collator import Collator
from vlmpack.sources.media import files, video_scan


def processor_named(name):
    if name == "smolvlm2":
        return transformers.AutoProcessor.from_pretrained(
            "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
        )
    limits = {"shortest_edge": 4096, "longest_edge": 25165824}  # the released checkpoints'
    written = "'<|vision_start|><|video_pad|><|vision_end|>' if part.type == 'video' else part.text"
    return transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(patch_size=16),
        qwen().tokenizer,
        transformers.Qwen3VLVideoProcessor(size=limits),
        chat_template=QWEN_TEMPLATE.replace("part.text", written),
    )


def long_video(folder, minutes):
    """A drifting texture at 640 x 360 and 30 frames a second, with x264's usual key frames."""
    coarse = torch.rand(1, 3, 90, 160, generator=torch.Generator().manual_seed(0)) * 255
    texture = torch.nn.functional.interpolate(coarse, scale_factor=8, mode="bilinear")
    texture = texture[0].permute(1, 2, 0).byte().numpy()
    with av.open(str(folder / "long.mp4"), "w") as container:
        stream = container.add_stream("libx264", 30, options={"preset": "veryfast"})
        stream.width, stream.height = 640, 360
        for number in range(int(1800 * minutes)):
            top, left = abs(number % 720 - 360), abs(number % 1280 - 640)
            window = np.ascontiguousarray(texture[top : top + 360, left : left + 640])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(window, "rgb24")))
        container.mux(stream.encode())
    record = {"video": "long.mp4", "question": "What moves?", "answer": "The colours."}
    (folder / "long.jsonl").write_text(json.dumps(record))
    return folder / "long.jsonl"


class Stock(torch.utils.data.Dataset):
    """It is given each file's true count of frames, which the reader takes from the header."""

    def __init__(self, processor, samples, sizes):
        self.processor, self.samples, self.sizes = processor, samples, sizes

    def __len__(self):
        return 1 << 20

    def __getitem__(self, at):
        sample, size = self.samples[at % len(self.samples)], self.sizes[at % len(self.samples)]

        def choose(metadata):
            metadata.total_num_frames, metadata.duration = size.frames, size.seconds
            return self.processor.video_processor.sample_frames(metadata)

        frames, metadata = read_video_pyav(sample.videos[0].path, choose)
        messages = [
            {"role": turn.role, "content": [self._part(part) for part in turn.parts]}
            for turn in sample.turns
        ]
        text = self.processor.apply_chat_template(messages, tokenize=False)
        how = {"video_metadata": [metadata], "do_sample_frames": False, "return_tensors": "pt"}
        return dict(self.processor(text=[text], videos=[[frames]], **how))

    @staticmethod
    def _part(part):
        return {"type": "text", "text": part} if isinstance(part, str) else {"type": "video"}


def decode_bare(path, plan):
    """To RGB at the file's own size, with a seek wherever vlmpack makes one."""
    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.thread_count, frames = 1, container.decode(stream)
        for target, key in plan:
            if key is not None:
                container.seek(key, stream=stream)
                frames = container.decode(stream)
            next(frame for frame in frames if frame.pts >= target).to_ndarray(format="rgb24")


def bare_counts(plans, workers):
    with ThreadPoolExecutor(workers) as pool:
        while True:
            jobs = islice(cycle(plans), max(len(plans), workers) * 2)
            yield len(list(pool.map(lambda job: decode_bare(*job), jobs)))


def stock_counts(stock, workers, together):
    # PyAV hangs in a forked worker once the parent has converted a frame.
    how = {"num_workers": workers, "multiprocessing_context": "spawn"}
    batches = iter(torch.utils.data.DataLoader(stock, None, **how))
    while True:
        yield sum(1 for _ in islice(batches, together))


def in_passes(counts, samples):
    """Clips differ widely in cost, so rates are taken over whole passes."""
    while True:
        total = 0
        while total < samples:
            total += next(counts)
        yield total


def seconds_to_measure(source, processor, folder):
    os.environ["VLMPACK_CACHE"] = tempfile.mkdtemp(dir=folder)
    files._scans = vlmpack.memo.Memo()
    measurer = vlmpack.data.load.measurer_for(processor, {})
    (shard,) = vlmpack.sources.open_source(source, measurer.options)
    measurer.family.encoder._checked_kinds.add("video")  # the processor is checked once in a run
    start = time.perf_counter()
    measurer.table(shard.scan())
    return time.perf_counter() - start


def run(flags, source, name, folder):
    processor, samples = processor_named(name), samples_of(source)
    data = vlmpack.load(source, processor, on_error="raise")
    items = (read_item(data.index, i) for i in data.ids)
    clips, plans, sizes, errors = {}, [], [], []
    stock = Stock(processor, samples, sizes)
    sizes += [data.index.find(i)[0].lines.media_sizes(i)[0] for i in data.ids]
    for at, (sample, size, item) in enumerate(zip(samples, sizes, items, strict=True)):
        (video,) = sample.videos
        clips.setdefault(video.path, at)
        with files.open_media(video, vlmpack.sources.ReadOptions(), was_measured=True) as opened:
            scan = video_scan.scan_of(video, opened, vlmpack.sources.ReadOptions())
        frames = data.family.cached_layout("video", tuple(size), True).frames
        plans.append((video.path, scan.plan(frames)[0]))
        found, expected = Collator(data.family).collate([[item]]), stock[at]
        assert torch.equal(found["input_ids"], expected["input_ids"]), video.name
        key = "pixel_values_videos" if "pixel_values_videos" in found else "pixel_values"
        apart = (found[key].flatten() - expected[key].flatten()).abs().mean()
        errors.append(float(apart) * data.family.video.normalization.std.max())
    print(
        f"{name}: ids equal; grey levels apart: mean {np.mean(errors):.2f}, worst {max(errors):.2f}"
    )

    theirs, ours = [], []
    for _ in range(flags.runs):
        start = time.perf_counter()
        assert all(stock[at] for at in clips.values())
        theirs.append(time.perf_counter() - start)
        ours.append(seconds_to_measure(source, processor, folder))
    theirs, ours = statistics.median(theirs), statistics.median(ours)
    print(
        f"  measuring {len(clips)} files: {ours:.3f} s against {theirs:.2f} s, {theirs / ours:.0f}x"
    )

    count = max(len(samples), flags.workers)
    repeated = vlmpack.mix({"clips": data}, repeats={"clips": 20 * flags.workers})
    room = int(data.index.tokens.max())
    loader = vlmpack.Loader(repeated, room, num_workers=flags.workers)
    contenders = {
        "DataLoader": lambda: stock_counts(stock, flags.workers, count),
        "bare decoding": lambda: bare_counts(plans, flags.workers),
        "vlmpack": lambda: in_passes(loader_counts(loader), count),
    }
    rates = median_rates(contenders, flags.seconds, flags.runs)
    for label, rate in rates.items():
        print(
            f"  {label:14} {rate:7.3f} samples a second; vlmpack is {rates['vlmpack'] / rate:.2f}x"
        )


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--long", type=float, metavar="MINUTES")
    parser.add_argument("--models", nargs="+", default=["smolvlm2", "qwen3-vl"])
    flags = parser.parse_args()
    warnings.simplefilter("ignore", vlmpack.VlmpackWarning)
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        os.environ["VLMPACK_CACHE"] = folder
        source = long_video(Path(folder), flags.long) if flags.long else flags.data
        for name in flags.models:
            run(flags, source, name, folder)


if __name__ == "__main__":
    main()
