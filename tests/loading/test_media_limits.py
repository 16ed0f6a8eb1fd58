"""Media past a limit is refused before it takes much memory or time."""

import io
import multiprocessing
import resource
import struct
import sys
import zlib

import psutil
import pytest
from PIL import Image
from support import kits, video

import vlmpack

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")


def black_png(width, height):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + zlib.crc32(kind + body).to_bytes(4)

    header = struct.pack(">IIBxxxx", width, height, 1)
    pixels = zlib.compress(bytes((1 + -(-width // 8)) * height), 1)
    Image.new("1", (1, 1)).save(file := io.BytesIO(), "PNG")
    return (
        file.getvalue()[:8] + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")
    )


def captioned(image, **more):
    return {"images": image, "caption": "Black.", **more}


SMALL = black_png(16, 16)
CASES = {
    "a sliver": ("gemma3", lambda: captioned(black_png(1, 50_000_000)), "image too large"),
    "a sliver to pad": (
        "llava-onevision",
        lambda: captioned([SMALL, black_png(2, 150_000)]),
        "image shape refused",
    ),
    "min_pixels": ("qwen3-vl", lambda: captioned(SMALL, min_pixels=10**11 - 1), "too many"),
    "many large sizes": ("qwen3-vl", lambda: captioned([SMALL] * 99, min_pixels=2**31), "too many"),
    "a size asked for": (
        "gemma3",
        lambda: captioned(SMALL, resized_height=10**9, resized_width=10**9),
        "image too large",
    ),
    "large frames": ("qwen3-vl", lambda: video.record([[black_png(9000, 9000)] * 9]), "too large"),
    "video_min_pixels": (
        "qwen3-vl",
        lambda: video.record([[SMALL] * 4], video_min_pixels=10**11 - 1),
        "too many",
    ),
    "video_start": ("qwen3-vl", lambda: video.record([[SMALL]], video_start="9" * 400), "seconds"),
}


@pytest.mark.parametrize(("name", "make", "message"), CASES.values(), ids=CASES)
def test_it_is_a_bad_record_within_caps_on_memory_and_time(name, make, message):
    record = make()
    processor = (video.processor if "videos" in record else kits.processor)(name)

    def load():
        most = psutil.Process().memory_info().vms + (1 << 30)
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
        with pytest.raises(vlmpack.BadRecordError, match=message):
            vlmpack.load([record], processor, on_error="raise")

    process = multiprocessing.get_context("fork").Process(target=load)
    process.start()
    process.join()
    assert process.exitcode == 0
