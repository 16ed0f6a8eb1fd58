"""Compare packers on a sizes file, and measure the planner's balance, speed and memory.

python benchmarks/packing.py rows SIZES.csv --max-tokens 4096 --max-images 18
python benchmarks/packing.py balance SIZES.csv --max-tokens 4096 --max-images 18
python benchmarks/packing.py stream SIZES.csv --max-tokens 8192 --max-images 32
python benchmarks/packing.py speed SIZES.csv --max-tokens 512 --samples 100000000
python benchmarks/packing.py memory SIZES.csv --max-tokens 512
"""

import argparse
import functools
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from randomness import length_trend, mates_meeting_again
from rich.console import Console
from rich.table import Table

from vlmpack.errors import VlmpackError
from vlmpack.planning import (
    LeftOut,
    Planner,
    PlanSettings,
    Rows,
    Sizes,
    WindowPacker,
    pack,
    summarize,
)
from vlmpack.planning.shuffle import permutation
from vlmpack.sources.sizes_csv import read_sizes

WINDOW = 2048
MMDP_SEQUENCES = 1024
MMDP_SLACK = 5
MOST_FOR_OTHERS = 2_000_000  # The other packers hold Python objects or every token.


def timed(work: Callable):
    start = time.perf_counter()
    result = work()
    return result, time.perf_counter() - start


def budgets(sizes: Sizes, settings: PlanSettings) -> list[tuple[np.ndarray, int]]:
    pairs = (
        (sizes.tokens, settings.max_tokens),
        (sizes.images, settings.max_images),
        (sizes.image_tokens, settings.max_image_tokens),
    )
    return [(column, limit) for column, limit in pairs if column is not None and limit]


def ours(sizes: Sizes, settings: PlanSettings, strategy: str) -> Rows:
    return pack(
        sizes.tokens,
        sizes.images,
        image_tokens=sizes.image_tokens,
        max_tokens=settings.max_tokens,
        max_images=settings.max_images,
        max_image_tokens=settings.max_image_tokens,
        strategy=strategy,
    )


def mmdp_knapsack(sizes: Sizes, settings: PlanSettings) -> Rows:
    """mmdp's method, written afresh: the balanced knapsack on 1,024 rows' worth at a time."""
    columns, limits = zip(*budgets(sizes, settings), strict=True)
    size = np.stack(columns, axis=1).astype(np.int64)
    running = np.cumsum(size[:, 0])
    rows, start = [], 0
    while start < len(size):
        full = running[start] - size[start, 0] + MMDP_SEQUENCES * settings.max_tokens
        end = min(int(np.searchsorted(running, full)) + 1, len(size))
        opened = -(-int(size[start:end, 0].sum()) // settings.max_tokens) + MMDP_SLACK
        load = np.zeros((opened + end - start, len(limits)), np.int64)
        members = [[] for _ in load]
        for sample in start + np.argsort(-size[start:end, 0], kind="stable"):
            able = np.flatnonzero((load[:opened] + size[sample] <= limits).all(axis=1))
            row = able[np.argmin(load[able, 0])] if len(able) else opened
            opened = max(opened, row + 1)
            load[row] += size[sample]
            members[row].append(sample)
        rows += filter(None, members)
        start = end
    return Rows.of(rows)


def trl_packer(sizes: Sizes, settings: PlanSettings) -> Callable:
    """TRL's pack_dataset with its defaults. Each token is its sample's position."""
    import datasets
    import pyarrow as pa
    from trl import pack_dataset

    datasets.disable_progress_bars()
    offsets = np.concatenate([[0], np.cumsum(sizes.tokens, dtype=np.int64)])
    values = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes.tokens)
    dataset = datasets.Dataset(
        pa.table({"input_ids": pa.LargeListArray.from_arrays(offsets, values)}), fingerprint="sizes"
    )

    return functools.partial(pack_dataset, dataset, settings.max_tokens)


def trl_rows(packed) -> Rows:
    return Rows.of([np.unique(row["input_ids"]) for row in packed.with_format("numpy")])


def compare_rows(sizes: Sizes, settings: PlanSettings) -> Table:
    sizes = sizes.take(permutation(len(sizes), settings.seed))
    packers = {
        name: functools.partial(ours, sizes, settings, name)
        for name in ("greedy", "ffd", "balanced", "optimal")
    }
    bound = Planner(sizes, settings).lower_bound()
    notes = [f"lower bound: {bound:,} rows"]
    if len(sizes) > MOST_FOR_OTHERS:
        notes.append(f"mmdp and TRL are run on at most {MOST_FOR_OTHERS:,} samples: see --samples")
    else:
        packers["mmdp's knapsack"] = functools.partial(mmdp_knapsack, sizes, settings)
        try:
            packers["TRL's pack_dataset"] = trl_packer(sizes, settings)
        except ImportError:
            notes.append("install trl to see it here")
    table = Table("packer", "rows", "gap", "padding", "rows over a budget", "seconds")
    table.caption = "; ".join(notes)
    for name, packer in packers.items():
        if not name.startswith(("mmdp", "TRL")):
            packer()  # Compile first.
        rows, seconds = timed(packer)
        if not isinstance(rows, Rows):
            rows = trl_rows(rows)
        if not np.array_equal(np.sort(rows.members), np.arange(len(sizes))):
            table.caption += f"; {name} lost or repeated samples"
        over = np.any([rows.totals(column) > most for column, most in budgets(sizes, settings)], 0)
        padding = 1 - sizes.tokens.sum(dtype=np.int64) / (len(rows) * settings.max_tokens)
        gap = len(rows) / bound - 1
        figures = f"{len(rows):,}", f"{gap:.2%}", f"{padding:.2%}", f"{over.sum():,}"
        table.add_row(name, *figures, f"{seconds:.2f}")
    return table


def compare_balance(sizes: Sizes, settings: PlanSettings) -> Table:
    table = Table("ranks", "balance", "idle tokens", "idle images", "source mix", "trend", "mates")
    for ranks in (8, 64):
        for balance in (True, False):
            planner = Planner(sizes, replace(settings, world_size=ranks, balance=balance))
            plan = planner.plan(0)
            summary = summarize(planner, plan)
            vision = (
                summary.idle_images if sizes.image_tokens is None else summary.idle_image_tokens
            )
            shares = summary.idle_tokens, vision, summary.mix_distance
            table.add_row(
                str(ranks),
                str(balance),
                *("" if share is None else f"{share:.2%}" for share in shares),
                f"{length_trend(sizes, plan):+.3f}",
                f"{mates_meeting_again(plan, planner.plan(1)):.2%}",
            )
    return table


def compare_stream(sizes: Sizes, settings: PlanSettings) -> Table:
    order, packer = permutation(len(sizes), settings.seed), WindowPacker(settings)
    waiting, read, rows = order[:0], 0, 0
    while read < len(order):
        fresh = order[read : read + WINDOW - len(waiting)]
        waiting, read = np.concatenate([waiting, fresh]), read + len(fresh)
        window = packer.pack(sizes.take(waiting), seed=read, final=read == len(order))
        waiting, rows = waiting[window.carry], rows + len(window.rows)
    indexed = Planner(sizes, settings).packed_rows
    table = Table(f"rows in windows of {WINDOW:,}", "rows with an index", "difference")
    table.add_row(f"{rows:,}", f"{indexed:,}", f"{rows / indexed - 1:+.2%}")
    return table


def compare_speed(sizes: Sizes, settings: PlanSettings) -> Table:
    settings = replace(settings, world_size=8)
    sizes = sizes.take(permutation(len(sizes), settings.seed))
    Planner(sizes, settings).plan(0)  # Compile first.
    planner, solving = timed(lambda: Planner(sizes, settings))
    _, drawing = timed(lambda: planner.plan(0))
    floats = np.random.default_rng(0).random(len(sizes))
    _, sorting = timed(lambda: np.argsort(floats))
    table = Table("samples", "whole plan, s", "later epoch, s", "argsort, s", "plan / argsort")
    whole = solving + drawing
    table.add_row(
        f"{len(sizes):,}", *(f"{x:.2f}" for x in (whole, drawing, sorting, whole / sorting))
    )
    return table


def compare_memory(sizes: Sizes, settings: PlanSettings) -> Table:
    """Counts every NumPy array, touched or not. The solver's own few megabytes are not seen."""
    settings = replace(settings, world_size=8)
    Planner(sizes, settings).plan(0)  # Compile first.
    tracemalloc.start()
    planner = Planner(sizes, settings)
    plan = planner.plan(0)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    table = Table("samples", "steps", "peak bytes a sample", "bytes a sample kept")
    samples = len(sizes)
    table.add_row(
        f"{samples:,}", f"{plan.steps:,}", f"{peak / samples:.1f}", f"{held / samples:.1f}"
    )
    return table


MODES = {
    "rows": compare_rows,
    "balance": compare_balance,
    "stream": compare_stream,
    "speed": compare_speed,
    "memory": compare_memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mode", choices=MODES)
    parser.add_argument("sizes", help="a CSV as for vlmpack plan --sizes")
    parser.add_argument("--max-tokens", type=int, required=True)
    parser.add_argument("--max-images", type=int)
    parser.add_argument("--max-image-tokens", type=int)
    parser.add_argument("--samples", type=int, help="draw this many from the table at random")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    console = Console()
    try:
        settings = PlanSettings(
            max_tokens=args.max_tokens,
            max_images=args.max_images,
            max_image_tokens=args.max_image_tokens,
            seed=args.seed,
        )
        sizes = read_sizes(args.sizes)
        left_out = LeftOut(sizes, settings)
        left_out.refuse_all()
    except VlmpackError as error:
        parser.error(str(error))
    if len(left_out):
        console.print(f"{len(left_out):,} samples are over a budget, and left out")
        sizes = sizes.take(left_out.kept())
    if args.samples:
        sizes = sizes.take(np.random.default_rng(args.seed).integers(len(sizes), size=args.samples))
    console.print(MODES[args.mode](sizes, settings))


if __name__ == "__main__":
    main()
