"""What `samples_per_step` costs in rows and idle time, beside a free plan with steps as large."""

import argparse
from dataclasses import replace
from pathlib import Path

from vlmpack.planning import Planner, PlanSettings
from vlmpack.planning.epoch.steps import idle_millionths
from vlmpack.planning.stats.summary import rank_loads
from vlmpack.sources.sizes_csv import read_sizes


def describe(sizes, settings):
    plan = Planner(sizes, settings).plan()
    columns = [column for column in (sizes.tokens, sizes.vision) if column is not None]
    idle = " and ".join(f"{idle_millionths(rank_loads(plan, each)) / 1e6:.1%}" for each in columns)
    samples = len(plan.rows.members) / plan.steps
    return f"{samples:.0f} samples a step, {len(plan.rows):,} rows, idle {idle}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=Path, nargs="+", help="CSV files of sizes")
    parser.add_argument("--max-tokens", type=int, default=4096)
    parser.add_argument("--world-size", type=int, default=8)
    parser.add_argument("--samples-per-step", type=int, nargs="+", default=[128, 32])
    flags = parser.parse_args()
    free = PlanSettings(max_tokens=flags.max_tokens, world_size=flags.world_size)
    for path in flags.sizes:
        sizes = read_sizes(path)
        in_pass = len(sizes) / Planner(sizes, free).steps
        for wanted in flags.samples_per_step:
            nearest = replace(free, grad_accum=max(round(wanted / in_pass), 1))
            print(f"{path.name}, free: {describe(sizes, nearest)}")
            print(f"{path.name}, exact: {describe(sizes, replace(free, samples_per_step=wanted))}")


if __name__ == "__main__":
    main()
