"""The same records written in every container, and short ways to read them back."""

import csv
import gzip
import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from vlmpack.errors import BadRecordError
from vlmpack.sources import ReadOptions, open_source, probe_image
from vlmpack.sources.shard import scan_or_warn

CONTAINERS = (
    "parquet",
    "arrow",
    "json",
    "jsonl",
    "jsonl.gz",
    "json.gz",
    "csv",
    "tsv",
    "tar",
    "tar.gz",
)


def picture(width=8, height=6, kind="PNG", seed=0, **settings):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return encode(Image.fromarray(pixels), kind, **settings)


def encode(image, kind="PNG", **settings):
    buffer = io.BytesIO()
    image.save(buffer, kind, **settings)
    return buffer.getvalue()


def tar_bytes(members, tar_format=tarfile.PAX_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tar_format) as archive:
        for name, data in members:
            header = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return buffer.getvalue()


def container_bytes(kind, records, rows_per_group=16):
    """Flat records of strings (and bytes, for Parquet and Arrow) as one file."""
    if kind.endswith(".gz"):
        return gzip.compress(container_bytes(kind[:-3], records))
    if kind == "json":
        return json.dumps(records, indent=1, ensure_ascii=False).encode()
    if kind == "jsonl":
        return "".join(json.dumps(r, ensure_ascii=False) + "\n" for r in records).encode()
    if kind == "tar":
        return tar_bytes((f"{i:04}.json", json.dumps(r).encode()) for i, r in enumerate(records))
    if kind in ("csv", "tsv"):
        text = io.StringIO()
        writer = csv.DictWriter(text, list(records[0]), delimiter="," if kind == "csv" else "\t")
        writer.writeheader()
        writer.writerows(records)
        return text.getvalue().encode()
    table, buffer = pa.Table.from_pylist(records), io.BytesIO()
    if kind == "parquet":
        pq.write_table(table, buffer, row_group_size=rows_per_group)
    else:
        with pa.ipc.new_stream(buffer, table.schema) as writer:
            writer.write_table(table, rows_per_group)
    return buffer.getvalue()


def captioned(kind, images):
    """Embedded images with captions, as a tar or in four row groups."""
    if kind == "tar":
        pairs = (((f"{i}.png", image), (f"{i}.txt", b"C")) for i, image in enumerate(images))
        return tar_bytes(member for pair in pairs for member in pair)
    return container_bytes(kind, [{"image": x, "text": "C"} for x in images], len(images) // 4)


def questions(count, start=0):
    return [{"question": f"q{i}", "answer": f"a{i}"} for i in range(start, start + count)]


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def outline(sample, options=None):
    """Turns as tuples, each image as its width. A bad record as its cause."""
    if isinstance(sample, BadRecordError):
        return sample.cause
    options = options or ReadOptions()
    return [
        (
            turn.role if turn.trainable else f"{turn.role} (no loss)",
            *(p if isinstance(p, str) else probe_image(p, options).size.width for p in turn.parts),
        )
        for turn in sample.turns
    ]


def scan(source, **settings):
    """Every sample or fault of a source, having checked that `read` gives the same."""
    results = []
    for shard in open_source(source, ReadOptions(**settings)):
        entries = list(scan_or_warn(shard))
        for locator, result in reversed(entries):
            if not isinstance(result, BadRecordError):
                assert shard.read(locator) == result
        results += [result for _, result in entries]
    return results


def outlines(source, **settings):
    return [outline(result, ReadOptions(**settings)) for result in scan(source, **settings)]


def answers(source, **settings):
    """The last turn's text of each sample, or the cause of its fault."""
    return [
        result.cause if isinstance(result, BadRecordError) else result.turns[-1].text
        for result in scan(source, **settings)
    ]
