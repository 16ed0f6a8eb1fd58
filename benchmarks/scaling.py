"""The local plan beside the global one, and one rank's start-up on a very large index.

python benchmarks/scaling.py local SIZES.csv --max-tokens 8192 --max-images 32
python benchmarks/scaling.py start SIZES.csv --max-tokens 8192 --max-images 32 --samples 100000000
"""

import argparse
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from vlmpack.planning import Planner, PlanSettings, summarize
from vlmpack.planning.epoch.local_plan import LocalPlan
from vlmpack.sources.sizes_csv import read_sizes


def compare_plans(sizes, settings, args):
    """Shards are equal runs of the table, in file order and after a shuffle."""
    shard = np.arange(len(sizes)) * args.shards // len(sizes)
    orders = {"file order": shard, "shuffled": np.random.default_rng(0).permutation(shard)}
    for nodes in args.nodes:
        job = replace(settings, world_size=nodes * args.ranks_per_node)
        planner = Planner(sizes, job)
        whole = planner.steps * job.rows_per_step
        for name, shard in orders.items():
            plan = LocalPlan(
                sizes,
                shard,
                job,
                shard_window=args.window,
                ranks_per_node=args.ranks_per_node,
                epoch=0,
            )
            where = plan.assignments()
            visits = np.unique(
                where["rank"] // args.ranks_per_node * args.shards + shard[where["sample"]]
            )
            summary = summarize(planner, plan)
            print(
                f"{nodes:2} nodes, {name:10}: {len(plan.rows):,} rows against {whole:,} "
                f"({len(plan.rows) / whole - 1:+.2%}), "
                f"{len(visits) / args.shards:.3f} fetches a shard, "
                f"idle {summary.idle_tokens:.1%} in tokens, "
                f"{summary.idle_images or 0:.1%} in images"
            )


def memory():
    lines = Path("/proc/self/status").read_text().splitlines()
    sizes = {line.split(":")[0]: int(line.split()[1]) / 2**20 for line in lines if "kB" in line}
    return "{RssAnon:.2f} GB private, {RssFile:.2f} GB mapped, peak {VmHWM:.2f} GB".format(**sizes)


def start_one_rank(sizes, settings, args):
    """A real Loader over generated size columns, stored and mapped as the index stores them."""
    import pyarrow as pa

    import vlmpack
    from vlmpack.data.ids import Ids
    from vlmpack.index import Measurer
    from vlmpack.index.index import Index, IndexSegment, sizes_path
    from vlmpack.index.indexed_shard import IndexedShard
    from vlmpack.index.stored import write_tables
    from vlmpack.index.table import SIZES_SCHEMA
    from vlmpack.models import family_for
    from vlmpack.models.tiny import tiny_idefics3
    from vlmpack.sources import ReadOptions, open_source

    options, family = ReadOptions(), family_for(tiny_idefics3()[0])
    (shard,) = open_source([{"question": "?", "answer": "!"}], options)
    each = args.samples // args.shards
    measurer = Measurer(family=family, options=options)
    segments = [
        IndexSegment(IndexedShard(shard, measurer, Path(f"{n}")), 0, each)
        for n in range(args.shards)
    ]
    generator = np.random.default_rng(0)
    drawn = sizes.take(generator.integers(len(sizes), size=each * args.shards))
    hashes = generator.integers(2**63, size=len(drawn), dtype=np.uint64)
    columns = {f.name: np.zeros(len(drawn), f.type.to_pandas_dtype()) for f in SIZES_SCHEMA}
    columns |= {"tokens": drawn.tokens, "images": drawn.images, "image_tokens": drawn.images * 16}
    columns |= {"label_tokens": drawn.tokens // 4, "hash": hashes}
    write_tables(sizes_path(segments), SIZES_SCHEMA, [pa.table(columns, schema=SIZES_SCHEMA)])
    del drawn, hashes, columns
    pa.default_memory_pool().release_unused()
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    print(
        f"{each * args.shards:,} samples in {args.shards:,} shards; before: {memory()}", flush=True
    )

    began = time.perf_counter()
    index = Index(segments)
    data = vlmpack.Dataset(
        index=index, family=family, ids=Ids(np.flatnonzero(index.tokens)), sources=(("sizes", 0),)
    )
    loader = vlmpack.Loader(
        data,
        settings.max_tokens,
        max_images=settings.max_images,
        rank=517,
        world_size=1024,
        shard_window=args.window,
        ranks_per_node=args.ranks_per_node,
    )
    loader.state_dict()  # the fingerprints that ranks compare before the first batch
    print(f"{len(loader):,} steps, ready in {time.perf_counter() - began:.1f} s: {memory()}")


def open_shards(sizes, settings, args):
    """A second `load` of real files, which is the part of start-up that `start` leaves out."""
    import vlmpack
    from vlmpack.models.tiny import tiny_idefics3

    processor = tiny_idefics3()[0]
    line = '{"question": "%d %d?", "answer": "Yes."}\n'
    with tempfile.TemporaryDirectory() as folder:
        for shard in range(args.shards):
            lines = (line % (shard, n) for n in range(args.samples // args.shards))
            Path(folder, f"{shard:06}.jsonl").write_text("".join(lines))
        vlmpack.load(folder, processor)
        began = time.perf_counter()
        data = vlmpack.load(folder, processor)
        print(
            f"{len(data):,} samples in {args.shards:,} shards: {time.perf_counter() - began:.2f} s"
        )


MODES = {"local": compare_plans, "start": start_one_rank, "open": open_shards}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mode", choices=list(MODES))
    parser.add_argument("sizes", type=Path)
    parser.add_argument("--max-tokens", type=int, required=True)
    parser.add_argument("--max-images", type=int)
    parser.add_argument("--shards", type=int, default=128)
    parser.add_argument("--window", type=int, default=16, help="0 for a global plan, with start")
    parser.add_argument("--nodes", type=int, nargs="+", default=[1, 4, 8])
    parser.add_argument("--ranks-per-node", type=int, default=8)
    parser.add_argument("--samples", type=int, default=1_000_000)
    args = parser.parse_args()
    settings = PlanSettings(max_tokens=args.max_tokens, max_images=args.max_images)
    with tempfile.TemporaryDirectory() as os.environ["VLMPACK_CACHE"]:
        MODES[args.mode](read_sizes(args.sizes), settings, args)


if __name__ == "__main__":
    main()
