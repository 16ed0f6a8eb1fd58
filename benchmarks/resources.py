"""Memory over an epoch at one and ten times the data, and the bytes that an epoch reads (Linux)."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
from workload import SMOLLM, argument_parser, repeated

import vlmpack


def counter(file, name, process="self"):
    lines = Path("/proc", str(process), file).read_text().splitlines()
    return next((int(line.split()[1]) for line in lines if line.startswith(f"{name}:")), 0)


def private_megabytes():
    """With that of the child processes, which decode video."""
    total = counter("status", "RssAnon")
    for child in psutil.Process().children():
        with suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            total += counter("status", "RssAnon", child.pid)
    return total / 1024


def load(source, processor):
    return vlmpack.load(**source, processor=processor or vlmpack.FixedImageProcessor(SMOLLM))


def one_epoch(source, processor, workers):
    data = load(source, processor)
    loader = vlmpack.Loader(data, max_tokens=4096, max_images=32, num_workers=workers)
    size = sum(segment.part.shard.size_bytes for segment in data.index.segments)
    images = data.conversation(data.ids[0]).images
    holds_images = images and not any(image.path for image in images)
    results = []
    for epoch in range(2):
        loader.set_epoch(epoch)
        before = counter("io", "rchar")
        memory = [private_megabytes() for _ in loader]
        read = (counter("io", "rchar") - before) / size
        third = len(memory) // 3
        peaks = ", ".join(f"{max(memory[n * third : (n + 1) * third]):.0f}" for n in range(3))
        results.append(
            f"{len(data):7,} samples, epoch {epoch}: peak private memory in each third {peaks} MB"
            + (f"; read {read:.2f} times the data files' bytes" if holds_images else "")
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
