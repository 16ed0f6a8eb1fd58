"""The worker's program. Its one argument is a socket, on which `process.py` sends requests."""

import io
import pickle
import signal
import socket
import sys
from contextlib import suppress
from pkgutil import resolve_name

import av

from vlmpack.sources.media.ffmpeg.job import RefusedError, reply

_JOBS = {"video": "video_job:VideoJob", "audio": "audio_job:AudioJob"}  # imported on first use


def serve(connection: socket.socket) -> None:
    with connection.makefile("rb") as requests, connection.makefile("wb") as replies:
        reply(replies, "alive")
        while (start := socket.recv_fds(connection, 1, 1))[0]:
            data, kind, method, limits, arguments = pickle.load(requests)
            job = resolve_name(f"{__package__}.{_JOBS[kind]}")
            with open(start[1][0], "rb") if start[1] else io.BytesIO(data) as file:
                try:
                    reply(replies, "done", getattr(job(file, replies, *limits), method)(*arguments))
                except RefusedError as error:
                    reply(replies, "refused", error.args)
                except av.error.FFmpegError as error:
                    detail = (
                        f"cannot be read as {kind} ({error.strerror}). It may be cut short, or a "
                        f"playlist. Replace it, or convert it to {job.usual_format}"
                    )
                    reply(replies, "refused", (f"unreadable {kind}", detail))
            signal.alarm(0)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, whose exit ends this
    with suppress(ConnectionError):
        serve(socket.socket(fileno=int(sys.argv[1])))
