"""How costs grow: each case at one size and at ten times that.

python benchmarks/growth.py linear
python benchmarks/growth.py shards --size 2000
python benchmarks/growth.py images --size 5000 --ranks 4
python benchmarks/growth.py remote --size 100
python benchmarks/growth.py warm --size 20000
python benchmarks/growth.py hub --size 12

`linear` runs the cases in which one record or one mixture grows, and prints how many times the cost
grew. Each can also be named alone. The others show the cost of starting.

`remote` runs an S3 server on loopback, and `hub` the tests' stand-in for the Hugging Face hub. Both
need the development extras.
"""

import argparse
import copy
import gc
import io
import json
import logging
import multiprocessing
import os
import sys
import tempfile
import time
import tracemalloc
import warnings
from collections import Counter
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import vlmpack
from vlmpack.data.reading import read_item
from vlmpack.models.tiny import tiny_idefics3

MAX_TOKENS = 1024
TESTS = Path(__file__).parents[1] / "tests"


def png(number):
    file = io.BytesIO()
    Image.new("RGB", (16, 16), number).save(file, "PNG")
    return file.getvalue()


def jsonl(count, images, answer="Yes."):
    """Records about the files `images/N.png`, or about none if `images` is 0."""
    lines = (
        {"question": f"{n}?", "answer": answer}
        | ({"image": f"images/{n % images}.png"} if images else {})
        for n in range(count)
    )
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


@contextmanager
def measuring(title, requests=()):
    """Prints the block's seconds, and the files that it looked at or found in listings."""
    stats, listed, before = [], [], len(requests)
    stat, scandir, listdir = os.stat, os.scandir, os.listdir

    def counted_stat(path, **options):
        stats.append(str(path).endswith(".png"))
        return stat(path, **options)

    def counted_listing(function):
        return lambda path: listed.append(len(listdir(path))) or function(path)

    with mock.patch.multiple(
        os, stat=counted_stat, scandir=counted_listing(scandir), listdir=counted_listing(listdir)
    ):
        began, cpu = time.perf_counter(), time.process_time()
        yield
        seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    methods = Counter(method for method, _ in requests[before:])
    print(
        f"  {title:30} {seconds:7.2f} s, {cpu:7.2f} CPU s, {len(stats):,} stats "
        f"({sum(stats):,} of images), {sum(listed):,} names listed"
        + (f", requests {dict(methods)}" if methods else ""),
        flush=True,
    )


def shards(folder, size, processor, args):
    """Parquet shards of two records, each of which the first Loader unpacks."""
    for n in range(size):
        rows = [{"image": png(n), "question": f"{n} {i}?", "answer": "Yes."} for i in range(2)]
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{n:06}.parquet")
    with measuring("cold load"):
        data = vlmpack.load(folder, processor, num_workers=0)
    with measuring("first Loader"):
        vlmpack.Loader(data, MAX_TOKENS)
    with measuring("warm load and Loader"):
        vlmpack.Loader(vlmpack.load(folder, processor), MAX_TOKENS)


def images(folder, size, processor, args):
    """Local image files with three records each, checked by the ranks of one node."""
    (folder / "images").mkdir()
    for n in range(size):
        (folder / f"images/{n}.png").write_bytes(png(n))
    (path := folder / "train.jsonl").write_bytes(jsonl(3 * size, size))
    vlmpack.load(path, processor)
    with measuring("warm load"):
        vlmpack.load(path, processor)
    with measuring("with check_images=False"):
        vlmpack.load(path, processor, check_images=False)
    fork = multiprocessing.get_context("fork")
    started = fork.Barrier(args.ranks)

    def rank(number):
        os.environ["LOCAL_WORLD_SIZE"] = str(args.ranks)
        started.wait()
        with measuring(f"rank {number} of {args.ranks}"):
            vlmpack.load(path, processor)

    ranks = [fork.Process(target=rank, args=(number,)) for number in range(args.ranks)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()


def remote(folder, size, processor, args):
    """Images in a bucket, with one record each."""
    from moto.server import ThreadedMotoServer
    from support.s3 import HOST, S3

    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "no_proxy": HOST}
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer(ip_address=HOST, port=0, verbose=False)
    server.start()
    s3 = S3(server.get_host_and_port()[1])
    for n in range(size):
        s3.put(f"images/{n}.png", png(n))
    url = s3.put("train.jsonl", jsonl(size, size))
    vlmpack.load(url, processor, storage_options=s3.options)
    with measuring("warm load", s3.requests):
        data = vlmpack.load(url, processor, storage_options=s3.options)
    with measuring("an epoch", s3.requests):
        for _ in vlmpack.Loader(data, MAX_TOKENS):
            pass
    s3.close()
    server.stop()


def hub(folder, size, processor, args):
    """Shards of about 1 MB on the hub, and one file of that total on a server with no ranges."""
    from support.containers import captioned, picture
    from support.hub import guarded_hub

    def epoch(reader, url, **options):
        if reader == "stream":
            return vlmpack.stream(url, processor, MAX_TOKENS, **options)
        return vlmpack.Loader(vlmpack.load(url, processor, num_workers=0, **options), MAX_TOKENS)

    pictures = [picture(290, 290, seed=n) for n in range(4 * size)]
    for kind, reader, on_hub in product(("parquet", "tar"), ("load", "stream"), (True, False)):
        step = 4 if on_hub else len(pictures)
        stored = {
            f"data/{n}.{kind}": captioned(kind, pictures[n : n + step])
            for n in range(0, len(pictures), step)
        }
        with guarded_hub() as server, tempfile.TemporaryDirectory() as os.environ["VLMPACK_CACHE"]:
            server.commit(stored)
            server.serves_ranges = on_hub
            if on_hub:
                batches = epoch(
                    reader, server.url(f"data/*.{kind}"), storage_options=server.options
                )
            else:
                batches = epoch(reader, server.web_url(f"data/0.{kind}"))
            samples = sum(len(row) for batch in batches for row in batch.sample_ids)
        total = sum(map(len, stored.values()))
        title = f"{'hf://' if on_hub else 'no ranges'}, {kind}, {reader}"
        print(
            f"  {title:30} {samples:,} samples, {total / 1e6:.1f} MB, "
            f"{server.api_calls} API calls, {server.bytes_sent / total:.3f} times the bytes",
            flush=True,
        )


def warm(folder, size, processor, args):
    """Text only, so that the index is all there is to check."""
    (path := folder / "train.jsonl").write_bytes(jsonl(size, 0, "Yes. " * 40))
    vlmpack.Loader(vlmpack.load(path, processor, text_only=True), MAX_TOKENS).state_dict()
    with measuring("warm load"):
        data = vlmpack.load(path, processor, text_only=True)
    with measuring("Loader and its first batch"):
        next(iter(vlmpack.Loader(data, MAX_TOKENS)))


def cpu_seconds(work):
    gc.collect()
    gc.freeze()  # or one collection of all that is imported would outweigh a small case
    began = time.process_time()
    work()
    return time.process_time() - began, "CPU s"


def chat(exchanges, *, images, reasoning=False):
    """One record, with an image in each of its first `images` questions."""
    messages = []
    for n in range(exchanges):
        thought = {"reasoning_content": f"It is {n}."} if reasoning else {}
        messages += [
            {"role": "user", "content": "<image>" * (n < images) + f"What is {n}?"},
            {"role": "assistant", "content": f"Yes. {n}", **thought},
        ]
    return {"images": [png(n) for n in range(images)], "messages": messages}


def saved(folder, record):
    """In a file, so that reading the record again costs what it does for a user."""
    for n, image in enumerate(record["images"]):
        (folder / f"{n}.png").write_bytes(image)
    names = [f"{n}.png" for n in range(len(record["images"]))]
    (path := folder / "train.jsonl").write_text(json.dumps(record | {"images": names}))
    return path


def pieces(folder, size, processor):
    """An epoch of one divided chat with an image, of so many exchanges."""
    how = {"overlong": "divide", "max_tokens": 128, "num_workers": 0}
    data = vlmpack.load(saved(folder, chat(size, images=1)), processor, **how)
    loader = vlmpack.Loader(data, MAX_TOKENS, num_workers=0)
    return cpu_seconds(lambda: list(loader))


def reasoning(folder, size, processor):
    """Measuring one chat of so many exchanges, whose template drops earlier reasoning."""
    tokenizer = copy.deepcopy(processor.tokenizer)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: "
        "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
        "{% endif %}{{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    record = chat(size, images=0, reasoning=True)
    vlmpack.load([chat(2, images=0, reasoning=True)], tokenizer, keep_reasoning=True)
    return cpu_seconds(lambda: vlmpack.load([record], tokenizer, keep_reasoning=True))


def dividing(folder, size, processor):
    """Dividing one chat of so many exchanges, with an image in each."""
    record = chat(size, images=size)
    return cpu_seconds(lambda: vlmpack.load([record], processor, overlong="divide", max_tokens=256))


def unbroken(folder, size, processor):
    """Dividing a text of so many thousand characters, with no punctuation."""
    record = {"text": "redblue" * (500 * size // 7) + " red" * (125 * size)}
    return cpu_seconds(
        lambda: vlmpack.load([record], processor, overlong="divide", max_tokens=MAX_TOKENS)
    )


def album(folder, size, processor):
    """Reading one sample with so many images."""
    record = chat(1, images=0) | {"images": [png(n) for n in range(size)]}
    data = vlmpack.load(saved(folder, record), processor, num_workers=0)
    return cpu_seconds(lambda: read_item(data.index, 0))


def lookalikes(folder, size, processor):
    """The peak memory of comparing so many pictures that differ in a few pixels."""
    random, records = np.random.default_rng(0), []
    pixels = random.integers(0, 256, (8, 8, 3), np.uint8).repeat(4, axis=0).repeat(4, axis=1)
    for n in range(size):
        other = pixels.copy()
        other[0, :2] = random.integers(0, 256, (2, 3))
        image = Image.fromarray(other if n % 10 else random.permutation(other))
        records.append({"image": image, "question": f"{n}?", "answer": "Yes."})
    data = vlmpack.load(records, processor)
    tracemalloc.start()
    data.deduplicate(near_images=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6, "MB"


def mixing(folder, size, processor):
    """Mixing so many sources, each the training side of a split."""
    sources = {}
    for n in range(size):
        records = [{"question": f"{n} {i}?", "answer": "Yes."} for i in range(20)]
        sources[str(n)] = vlmpack.load(records, processor, text_only=True).split(eval_size=2)[0]
    return cpu_seconds(lambda: vlmpack.mix(sources))


STARTING = {case.__name__: case for case in (shards, images, remote, hub, warm)}
# Each case, and the smaller of its two sizes.
LINEAR = {
    pieces: 100,
    reasoning: 30,
    dividing: 100,
    unbroken: 300,
    album: 300,
    lookalikes: 500,
    mixing: 30,
}


@contextmanager
def empty_folders():
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory() as os.environ["VLMPACK_CACHE"],
    ):
        yield Path(folder)


def compare(case, size, processor):
    costs = []
    for each in (max(size // 3, 2), size, 10 * size):  # the first only warms up
        with empty_folders() as folder, warnings.catch_warnings(action="ignore"):
            cost, unit = case(folder, each, processor)
        costs.append(cost)
    _, small, large = costs
    print(
        f"{case.__name__:11} {size:5,}: {small:7.3f} {unit:5}   {10 * size:6,}: {large:7.3f} "
        f"{unit:5}   x{large / small:5.1f}   {case.__doc__}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", choices=["linear", *(c.__name__ for c in LINEAR), *STARTING])
    parser.add_argument("--size", type=int, help="the smaller size")
    parser.add_argument("--ranks", type=int, default=4)
    args = parser.parse_args()
    sys.path.insert(0, str(TESTS))  # for the servers in tests/support
    processor = tiny_idefics3()[0]
    # Imports and compiling are paid once, before anything is timed.
    record = {"image": png(0), "question": "?", "answer": "Yes."}
    with empty_folders():
        list(vlmpack.Loader(vlmpack.load([record] * 9, processor), MAX_TOKENS))
    for case, size in LINEAR.items():
        if args.case in ("linear", case.__name__):
            compare(case, args.size or size, processor)
    if args.case in STARTING:
        for size in (smaller := args.size or 100, 10 * smaller):
            print(f"{args.case}, size {size:,}", flush=True)
            with empty_folders() as folder:
                STARTING[args.case](folder, size, processor, args)


if __name__ == "__main__":
    main()
