"""Run requests in decoder processes, and give up on one that dies or stops answering."""

import atexit
import os
import pickle
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlmpack.errors import BadRecordError, VlmpackError
from vlmpack.extras import require
from vlmpack.sample import MediaRef
from vlmpack.sources.options import ReadOptions
from vlmpack.threads import pause

_LIFE_SECONDS = 60  # before a process is replaced, so that no leak in a codec adds up
_BUFFER_BYTES = 4 << 20
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # or importing NumPy starts a thread for each core
    # Or glibc maps each block of samples anew, which takes a fifth as long as decoding it.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}

_idle: list["_Decoder"] = []


def decoder_faults(kind: str) -> tuple[str, str]:
    """The causes of bad records whose decoder hung, and whose decoder crashed."""
    return f"{kind} decoder hung", f"{kind} decoder crashed"


class _Decoder:
    def __init__(self, kind: str) -> None:
        require("av", extra=kind, needed_by=f"Reading {kind}")
        self.connection, theirs = socket.socketpair()
        with theirs:
            with suppress(OSError):  # a larger buffer only saves time
                theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
            number, paths = theirs.fileno(), [*sys.path, str(Path(__file__).parents[4])]
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker", str(number)],
                stdin=subprocess.DEVNULL,
                pass_fds=[number],
                env=os.environ
                | _ENVIRONMENT
                | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
            )
        self.replies = self.connection.makefile("rb")
        self.retires = time.monotonic() + _LIFE_SECONDS
        self.has_answered = False

    def send(self, file: int | bytes, *details: Any) -> None:
        data, descriptors = (file, list[int]()) if isinstance(file, bytes) else (b"", [file])
        socket.send_fds(self.connection, [b"."], descriptors)
        self.connection.sendall(pickle.dumps((data, *details)))

    def receive(self) -> tuple[str, Any, NDArray[np.uint8]]:
        kind, value, length = pickle.load(self.replies)
        self.has_answered = True
        data = np.empty(length, np.uint8)
        if self.replies.readinto(data.data) < length:
            raise EOFError
        return kind, value, data

    def close(self) -> None:
        self.process.kill()
        with suppress(subprocess.TimeoutExpired):  # it may be stuck on a lost disk
            self.process.wait(1)
        self.replies.close()
        self.connection.close()


def request(
    part: MediaRef, file: int | bytes, options: ReadOptions, method: str, *arguments: Any
) -> Iterator[tuple[Any, NDArray[np.uint8]]]:
    """The replies to a method of the kind's `Job`, the last of which is its result.

    `file` is an open descriptor, or the file's bytes.
    """
    decoder, patience, is_free = _take(part.kind), options.video_timeout, False
    hung, crashed = decoder_faults(part.kind)
    try:
        decoder.connection.settimeout(patience)
        decoder.send(file, part.kind, method, (options.max_frame_pixels, patience), arguments)
        while not is_free:
            pause()
            kind, value, data = decoder.receive()
            is_free = kind in ("done", "refused")
            if kind == "refused":
                raise BadRecordError(value[0], f"{part.name} {value[1].rstrip('.')}.")
            if kind != "alive":
                yield value, data
    except TimeoutError:
        raise BadRecordError(
            hung,
            f"{part.name} kept the decoder busy for {patience} s with no progress. Convert the "
            "file, or raise video_timeout if its disk is slow.",
        ) from None
    except (EOFError, ConnectionError, pickle.UnpicklingError):
        if not decoder.has_answered:
            raise VlmpackError(
                "The media decoder could not start. Check that `python -c 'import av'` works."
            ) from None
        raise BadRecordError(
            crashed,
            f"the decoder died on {part.name}. Convert the file, and check the free memory.",
        ) from None
    finally:
        if is_free and time.monotonic() < decoder.retires:
            _idle.append(decoder)
        else:
            decoder.close()


def _take(kind: str) -> _Decoder:
    with suppress(IndexError):
        while (decoder := _idle.pop()).process.poll() is not None:
            decoder.close()
        return decoder
    return _Decoder(kind)


@atexit.register
def close_idle() -> None:
    with suppress(IndexError):
        while True:
            _idle.pop().close()


os.register_at_fork(after_in_child=_idle.clear)  # they answer the parent
