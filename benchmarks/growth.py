"""How the cost of starting grows: each case at one size and at ten times that.

python benchmarks/growth.py shards --size 2000
python benchmarks/growth.py images --size 5000 --ranks 4
python benchmarks/growth.py remote --size 100
python benchmarks/growth.py warm --size 20000
python benchmarks/growth.py hub --size 12

`remote` runs an S3 server on loopback, and `hub` the tests' stand-in for the Hugging Face hub. Both
need the development extras.
"""

import argparse
import io
import json
import logging
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import vlmpack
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


CASES = {case.__name__: case for case in (shards, images, remote, hub, warm)}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", choices=list(CASES))
    parser.add_argument("--size", type=int, default=100, help="shards, images or records")
    parser.add_argument("--ranks", type=int, default=4)
    args = parser.parse_args()
    sys.path.insert(0, str(TESTS))  # for the servers in tests/support
    processor = tiny_idefics3()[0]
    # Imports and compiling are paid once, before anything is timed.
    record = {"image": png(0), "question": "?", "answer": "Yes."}
    with tempfile.TemporaryDirectory() as os.environ["VLMPACK_CACHE"]:
        list(vlmpack.Loader(vlmpack.load([record] * 9, processor), MAX_TOKENS))
    for size in (args.size, 10 * args.size):
        print(f"{args.case}, size {size:,}", flush=True)
        with (
            tempfile.TemporaryDirectory() as folder,
            tempfile.TemporaryDirectory() as os.environ["VLMPACK_CACHE"],
        ):
            CASES[args.case](Path(folder), size, processor, args)


if __name__ == "__main__":
    main()
