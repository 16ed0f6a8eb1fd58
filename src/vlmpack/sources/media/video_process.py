"""Run requests in decoder processes, and give up on one that dies or stops answering."""

import atexit
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlmpack.errors import BadRecordError, VlmpackError
from vlmpack.extras import require
from vlmpack.sample import VideoRef
from vlmpack.sources.options import ReadOptions
from vlmpack.threads import pause

HUNG, CRASHED = "video decoder hung", "video decoder crashed"

_REQUESTS_EACH = 500  # before a process is replaced, so that no leak in a codec adds up
_BUFFER_BYTES = 4 << 20

_idle: list["_Decoder"] = []


class _Decoder:
    def __init__(self) -> None:
        require("av", extra="video", needed_by="Reading video")
        self.connection, theirs = socket.socketpair()
        with theirs:
            with suppress(OSError):  # a larger buffer only saves time
                theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
            script, number = Path(__file__).with_name("video_worker.py"), theirs.fileno()
            self.process = subprocess.Popen(
                [sys.executable, "-P", script, str(number)],
                stdin=subprocess.DEVNULL,
                pass_fds=[number],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        self.replies = self.connection.makefile("rb")
        self.requests = 0
        self.has_answered = False

    def send(self, file: int | bytes, method: str, *details: Any) -> None:
        is_data = isinstance(file, bytes)
        self.requests += 1
        socket.send_fds(self.connection, [b"."], [] if isinstance(file, bytes) else [file])
        self.connection.sendall(pickle.dumps((method, file if is_data else b"", *details)))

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
    video: VideoRef, file: int | bytes, options: ReadOptions, method: str, *arguments: Any
) -> Iterator[tuple[Any, NDArray[np.uint8]]]:
    """The replies to a method of `video_worker.Job`, the last of which is its result.

    `file` is an open descriptor, or the video's bytes.
    """
    decoder, patience, is_free = _take(), options.video_timeout, False
    try:
        decoder.connection.settimeout(patience)
        decoder.send(file, method, (options.max_frame_pixels, patience), arguments)
        while not is_free:
            pause()
            kind, value, data = decoder.receive()
            is_free = kind in ("done", "refused")
            if kind == "refused":
                raise BadRecordError(value[0], f"{video.name} {value[1].rstrip('.')}.")
            if kind != "alive":
                yield value, data
    except TimeoutError:
        raise BadRecordError(
            HUNG,
            f"{video.name} kept the decoder busy for {patience} s with no progress. Convert the "
            "file, or raise video_timeout if its disk is slow.",
        ) from None
    except (EOFError, ConnectionError, pickle.UnpicklingError):
        if not decoder.has_answered:
            raise VlmpackError(
                "The video decoder could not start. Check that `python -c 'import av'` works."
            ) from None
        raise BadRecordError(
            CRASHED,
            f"the decoder died on {video.name}. Convert the file, and check the free memory.",
        ) from None
    finally:
        if is_free and decoder.requests < _REQUESTS_EACH:
            _idle.append(decoder)
        else:
            decoder.close()


def _take() -> _Decoder:
    with suppress(IndexError):
        while (decoder := _idle.pop()).process.poll() is not None:
            decoder.close()
        return decoder
    return _Decoder()


@atexit.register
def close_idle() -> None:
    with suppress(IndexError):
        while True:
            _idle.pop().close()


os.register_at_fork(after_in_child=_idle.clear)  # they answer the parent
