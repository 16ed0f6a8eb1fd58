"""Memory over two epochs, at one and at ten times the data (Linux)."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
from workload import SMOLLM, argument_parser, repeated

import vlmpack


def private_kilobytes(process):
    lines = Path("/proc", str(process), "status").read_text().splitlines()
    return next((int(line.split()[1]) for line in lines if line.startswith("RssAnon:")), 0)


def private_megabytes():
    """With that of the child processes, which make batches and decode video."""
    total = private_kilobytes("self")
    for child in psutil.Process().children():
        with suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            total += private_kilobytes(child.pid)
    return total / 1024


def load(source, processor):
    return vlmpack.load(**source, processor=processor or vlmpack.FixedImageProcessor(SMOLLM))


def one_epoch(source, processor, workers):
    data = load(source, processor)
    loader = vlmpack.Loader(data, max_tokens=4096, max_images=32, num_workers=workers)
    results = []
    for epoch in range(2):
        loader.set_epoch(epoch)
        memory = [private_megabytes() for _ in loader]
        third = len(memory) // 3
        peaks = ", ".join(f"{max(memory[n * third : (n + 1) * third]):.0f}" for n in range(3))
        results.append(
            f"{len(data):7,} samples, epoch {epoch}: peak private memory in each third {peaks} MB"
        )
    return results


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--processor", help="a model's name, in place of images of 256 px")
    args = parser.parse_args()
    for samples in (args.samples, 10 * args.samples):
        fresh = multiprocessing.get_context("spawn")
        with repeated(args.data, samples) as source, ProcessPoolExecutor(1, fresh) as pool:
            # Here, so that what measuring leaves in the heap is not counted.
            load(source, args.processor)
            epochs = pool.submit(one_epoch, source, args.processor, args.workers)
            print(*epochs.result(), sep="\n", flush=True)


if __name__ == "__main__":
    main()
