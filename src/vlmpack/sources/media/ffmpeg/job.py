"""What the worker's requests about video and about audio have in common."""

import pickle
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import av

# Given options, PyAV 17 and older crash on a file that names no stream in its header, such as FLV.
_TAKES_PROBING_OPTIONS = tuple(map(int, av.__version__.split(".")[:2])) >= (18, 1)


class RefusedError(Exception):
    """Its arguments are a bad record's cause, and what is wrong with the file."""


class Job:
    """One request about one file."""

    # Containers that hold their own data. Playlists, concat lists and patterns name other files.
    formats = "mov,matroska,avi,flv,mpegts,mpeg,asf,ogg,mxf"
    usual_format = ""  # to advise converting to

    def __init__(self, file: Any, replies: Any, most_pixels: int, patience: int) -> None:
        self._file, self._replies = file, replies
        self._most_pixels, self._patience = most_pixels, patience
        # Padding makes a frame in the decoder a little larger than it is shown.
        self._pixel_limit = {"max_pixels": str(min(2 * most_pixels + (1 << 16), 2**31 - 1))}
        self._beaten = time.monotonic()
        signal.alarm(2 * patience)

    def _beat(self) -> None:
        """Show that the work goes on. The alarm ends a hung process that has lost its parent."""
        if (now := time.monotonic()) > self._beaten + 0.25:
            self._beaten = now
            self._send("alive")

    def _send(self, kind: str, value: object = None, data: Any = b"") -> None:
        signal.alarm(0)  # the parent may take its time
        reply(self._replies, kind, value, data)
        signal.alarm(2 * self._patience)

    def _container(self, **options: str) -> Any:
        self._file.seek(0)
        options |= {"format_whitelist": self.formats, "protocol_whitelist": "none"}
        probing = self._pixel_limit if _TAKES_PROBING_OPTIONS else None
        return av.open(
            self._file, "r", container_options=options, options=probing, metadata_errors="ignore"
        )

    def _packets(self, container: Any, *streams: Any) -> Iterator[Any]:
        with suppress(av.error.InvalidDataError, av.error.EOFError):  # where a player stops too
            for packet in container.demux(*streams):
                self._beat()
                if packet.size:
                    yield packet


def is_default(stream: Any) -> bool:
    return bool(stream.disposition & av.stream.Disposition.default)


def reply(replies: Any, kind: str, value: object = None, data: Any = b"") -> None:
    pickle.dump((kind, value, len(data)), replies)
    replies.write(data)
    replies.flush()
