"""What streaming costs in rows against the indexed plan, and how its memory grows with the data.

python benchmarks/streaming.py rows SIZES.csv --max-tokens 8192 --max-images 32
python benchmarks/streaming.py memory --records 8000
"""

import argparse
import io
import resource
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
from PIL import Image

import vlmpack
from vlmpack.loading.stream.readers import ShardedReader
from vlmpack.loading.stream.row_groups import cut, is_worth_cutting
from vlmpack.loading.stream.step_sync import StepSync
from vlmpack.loading.stream.window_packer import MeasuredRecords, MeasuredSample, WindowOptions
from vlmpack.models.tiny import tiny_idefics3
from vlmpack.planning import Planner, PlanSettings
from vlmpack.sources.sizes_csv import read_sizes


def streamed(sizes, shards, settings, window):
    """All ranks' rows, the empty ones, and the least that the busiest rank's tokens allow."""
    images = np.zeros_like(sizes.tokens) if sizes.images is None else sizes.images

    def measure(raws):
        return MeasuredRecords(
            entries=[
                MeasuredSample(id=at, tokens=int(sizes.tokens[at]), images=int(images[at]))
                for at in (raw.value for raw in raws)
            ]
        )

    rows, left_out, most_tokens = [], [], 0
    for rank in range(settings.world_size):
        sync = StepSync(
            reader=ShardedReader([shard.tolist for shard in shards], counts=list(map(len, shards))),
            window=WindowOptions(settings=settings, size=window, measure=measure, group=64),
            epoch=0,
            rank=rank,
            report=lambda measured: left_out.extend(note.id for note in measured.skipped),
        )
        own = [[entry.id for entry in row] for found in sync.step_groups() for row in found.rows]
        most_tokens = max(most_tokens, sum(int(sizes.tokens[row].sum()) for row in own))
        rows += own
    seen = [sample for row in rows for sample in row]
    if not len(set(seen)) == len(seen) == len(sizes) - len(left_out):
        raise SystemExit("A sample was lost or repeated.")
    return len(rows), rows.count([]), -(-most_tokens // settings.max_tokens) * settings.world_size


def as_parquet(files, group, world_size):
    """The shards that a stream makes of local Parquet files with row groups of this size."""
    spans = cut([[len(f[at : at + group]) for at in range(0, len(f), group)] for f in files])
    if not is_worth_cutting(len(files), len(spans), world_size):
        return files
    return [files[span.file][span.rows] for span in spans]


def compare_rows(options):
    sizes = read_sizes(options.sizes)
    settings = PlanSettings(
        max_tokens=options.max_tokens,
        max_images=options.max_images,
        world_size=options.world_size,
        seed=options.seed,
    )
    indexed = Planner(sizes, settings).steps * settings.rows_per_step
    print(f"{len(sizes):,} samples; the indexed plan has {indexed:,} rows")
    in_order = np.arange(len(sizes))
    shuffled = np.random.default_rng(options.seed).permutation(len(sizes))
    layouts = {
        "one file, random order": [shuffled],
        "64 shards, random order": np.array_split(shuffled, 64),
        "64 shards, file order": np.array_split(in_order, 64),
        "one file, file order": [in_order],
    }
    for name in ("64 shards, file order", "one file, file order"):
        for group in (100, 1000):
            shards = as_parquet(layouts[name], group, settings.world_size)
            layouts[f"{name}, row groups of {group}"] = shards
    for name, shards in layouts.items():
        rows, fillers, least = streamed(sizes, shards, settings, options.window)
        print(
            f"{name:<43}{rows:>10,} rows {rows / indexed - 1:>+8.2%} {fillers:>6,} fillers; "
            f"as dealt, at least {least / indexed - 1:+.2%}"
        )


def records(count):
    generator = np.random.default_rng(0)
    for number in range(count):
        file = io.BytesIO()
        Image.fromarray(generator.integers(0, 256, (32, 128, 3), np.uint8)).save(file, "BMP")
        answer = "word " * int(generator.integers(1, 60))
        yield {"image": file.getvalue(), "question": f"What is {number}?", "answer": answer}


def peak_megabytes(count, window):
    processor = tiny_idefics3(["word"])[0]
    batches = vlmpack.stream(records(count), processor, max_tokens=2048, window=window)
    if sum(len(row) for batch in batches for row in batch.sample_ids) != count:
        raise SystemExit("A sample was lost or repeated.")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def compare_memory(options):
    # The short run shows what the libraries take, and leaves nothing to compile in the others.
    for count in (100, options.records, 10 * options.records):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            peak = pool.submit(peak_megabytes, count, options.window).result()
        print(f"{count:>10,} records of 12 kB: peak resident memory {peak:,.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    rows, memory = commands.add_parser("rows"), commands.add_parser("memory")
    rows.add_argument("sizes")
    rows.add_argument("--max-tokens", type=int, default=8192)
    rows.add_argument("--max-images", type=int)
    rows.add_argument("--world-size", type=int, default=1)
    rows.add_argument("--seed", type=int, default=0)
    memory.add_argument("--records", type=int, default=8000)
    for command, run in ((rows, compare_rows), (memory, compare_memory)):
        command.add_argument("--window", type=int, default=2048)
        command.set_defaults(run=run)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
