"""A cold `load` of LLaVA-style JSON against the least it could cost, and memory for long texts.

python benchmarks/measuring.py speed --records 5000
python benchmarks/measuring.py speed --data llava.json --image-root images
python benchmarks/measuring.py memory

The baseline parses the file with orjson, tokenises each record's text with `encode_batch` and reads
each image file once, on all cores. Each run has a process of its own, and starts after its imports.
"""

import argparse
import io
import multiprocessing
import os
import re
import resource
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import orjson
from PIL import Image
from workload import hardware, smolvlm

import vlmpack

RECORDS_AN_IMAGE = 4


def prose(generator, words):
    """English with a wide vocabulary: the words of Python's manual, at their own frequencies."""
    if not hasattr(prose, "words"):
        prose.words = np.array(re.findall(r"[A-Za-z]+[,.]?", " ".join(topics.values())), object)
    return " ".join(prose.words[generator.integers(len(prose.words), size=words)])


def photo(generator):
    """A JPEG of about COCO's size, which is 640 x 480 and 160 kB."""
    size = (640, int(generator.integers(360, 640)))[:: generator.choice([1, 1, -1])]
    noise = generator.integers(256, size=(size[1] // 3, size[0] // 3, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(noise).resize(size).save(file, "JPEG", quality=80)
    return file.getvalue()


def generate(folder, records):
    """Conversations of one to five exchanges and about 1,100 characters, as in LLaVA-Instruct."""
    generator = np.random.default_rng(0)
    photos = [photo(generator) for _ in range(50)]
    images = -(-records // RECORDS_AN_IMAGE)
    (folder / "images").mkdir()
    for number in range(images):  # bytes after a JPEG's end make each file different
        (folder / f"images/{number:012}.jpg").write_bytes(photos[number % 50] + b"%d" % number)
    rows = []
    for number, image in enumerate(generator.permutation(records) % images):
        turns = []
        for _ in range(generator.integers(1, 6)):
            question = prose(generator, generator.integers(5, 16)) + "?"
            answer = prose(generator, 1 + int(generator.exponential(55))) + "."
            turns += [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
        turns[0]["value"] = "<image>\n" + turns[0]["value"]
        rows.append({"id": str(number), "image": f"images/{image:012}.jpg", "conversations": turns})
    (folder / "llava.json").write_bytes(orjson.dumps(rows, option=orjson.OPT_INDENT_2))
    return folder / "llava.json"


def baseline(path, root, processor):
    records = orjson.loads(path.read_bytes())
    files = list({os.path.join(root, each["image"]) for each in records if each.get("image")})
    texts = ["\n".join(turn["value"] for turn in each["conversations"]) for each in records]

    def read(some):
        return sum(len(Path(file).read_bytes()) for file in some)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        sizes = pool.map(read, [files[at : at + 256] for at in range(0, len(files), 256)])
        for at in range(0, len(texts), 1024):
            processor.tokenizer.backend_tokenizer.encode_batch(texts[at : at + 1024])
        sum(sizes)
    return len(records)


def cold_load(path, root, processor):
    return len(vlmpack.load(path, processor, image_root=root))


def stream(path, root, processor):
    return len(list(vlmpack.stream(path, processor, max_tokens=4096)))


def usage():
    """Wall and CPU seconds, workers' included, and this process's peak memory in MB."""
    own, workers = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    cpu = own.ru_utime + own.ru_stime + workers.ru_utime + workers.ru_stime
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return np.array([time.perf_counter(), cpu, int(peak) / 1024])


def run_here(job, path, root):
    warnings.simplefilter("ignore", vlmpack.VlmpackWarning)
    processor = smolvlm(tiled=True)
    assert vlmpack.load and vlmpack.stream  # the first use of a name imports its module
    with tempfile.TemporaryDirectory() as os.environ["VLMPACK_CACHE"]:
        before = usage()
        job(path, root, processor)
        return usage() - before


def run(job, path, root):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(run_here, job, path, root).result()


def compare(path, root):
    least, ours = run(baseline, path, root), run(cold_load, path, root)
    for at, name in enumerate(["wall", "CPU"]):
        print(
            f"  {name:4}: baseline {least[at]:6.1f} s, load {ours[at]:6.1f} s, "
            f"{ours[at] / least[at]:.2f} times",
            flush=True,
        )


def speed(args):
    if args.data:
        compare(args.data, args.image_root or args.data.parent)
        return
    for records in (args.records, 10 * args.records):
        with tempfile.TemporaryDirectory() as folder:
            path = generate(Path(folder), records)
            print(f"{records:,} records, {path.stat().st_size / 1e6:.0f} MB of JSON")
            compare(path, folder)


def memory(args):
    text = prose(np.random.default_rng(0), 100_000)
    cases = [(1, 2, cold_load), (1, 20, cold_load), (8, 1, cold_load), (20, 4.5, stream)]
    for count, megabytes, job in cases:
        long = (text * 40)[: int(megabytes * 1e6)]
        answers = [long] * count + ["Yes."] * (count + 1)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "long.jsonl")
            path.write_bytes(
                b"\n".join(orjson.dumps({"question": "?", "answer": a}) for a in answers)
            )
            added = run(job, path, folder)[2]
        print(f"{job.__name__}, {count} x {megabytes} MB of text: adds {added:.0f} MB", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mode", choices=["speed", "memory"])
    parser.add_argument("--records", type=int, default=5000, help="and then ten times as many")
    parser.add_argument("--data", type=Path, help="your own file, in place of generated ones")
    parser.add_argument("--image-root", type=Path)
    args = parser.parse_args()
    print(hardware())
    {"speed": speed, "memory": memory}[args.mode](args)


if __name__ == "__main__":
    main()
