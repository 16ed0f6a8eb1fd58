"""The time to find the groups of `share_prefix`, beside that of the plan itself.

The file is measured once, and its index is copied to the size asked for. Each copy gets digests of
its own, as other images would, and all samples are shuffled.
"""

import statistics
import time
from dataclasses import replace

import numpy as np
from workload import argument_parser, hardware, smolvlm

import vlmpack
from vlmpack.planning import LeftOut, Planner, PlanSettings, Rows
from vlmpack.planning.prefix_groups import Prefixes, find_groups


def enlarged(data, ids, samples):
    order = np.random.default_rng(0).permutation(samples)
    copies, originals = np.divmod(order, len(ids))
    offsets, words = data.index.prefixes()
    places = Rows(np.arange(len(words)), offsets).take(ids[originals])
    words = words[places.members]
    salts = np.random.default_rng(1).integers(2**63, size=copies.max() + 1, dtype=np.uint64)
    words[::2] ^= salts[copies].repeat(places.counts() // 2)
    return Prefixes(places.offsets, words), data.sizes(ids[originals])


def seconds_for(work, runs):
    times = []
    for _ in range(runs + 1):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])  # the first run compiles


def main():
    parser = argument_parser(__doc__)
    parser.set_defaults(samples=10_000_000)
    parser.add_argument("--max-tokens", type=int, default=4096)
    parser.add_argument("--tiled", action="store_true")
    flags = parser.parse_args()
    data = vlmpack.load(flags.data, smolvlm(tiled=flags.tiled))
    plain = PlanSettings(max_tokens=flags.max_tokens, world_size=8)
    ids = data.ids.array[LeftOut(data.sizes(), plain).kept()]
    prefixes, sizes = enlarged(data, ids, flags.samples)

    def group():
        return find_groups(
            prefixes, np.arange(len(sizes)), sizes, replace(plain, share_prefix=True)
        )

    groups = group().sizes
    finding = seconds_for(group, flags.runs)
    print(f"{hardware()}\n{len(sizes):,} samples make {len(groups):,} groups in {finding:.2f} s")
    for name, items in (("samples", sizes), ("groups", groups)):
        planning = seconds_for(lambda items=items: Planner(items, plain).plan(0), flags.runs)
        print(f"a plan of the {name} takes {planning:.2f} s: {finding / planning:.2f}x")


if __name__ == "__main__":
    main()
