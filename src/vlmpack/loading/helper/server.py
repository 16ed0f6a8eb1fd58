"""The helper's own side. It has a thread for each worker thread of the training process."""

import os
import sys
import traceback
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Lock, Thread
from typing import Any

from vlmpack.loading.helper.wire import DONE, FAILED, Counterparts, Link, serving
from vlmpack.threads import wake_quietly

_warnings: deque[tuple[Any, ...]] = deque()  # they go home with the next result
_importing = Lock()  # transformers' lazy imports are not safe on two threads


def main() -> None:
    with suppress(OSError):  # short of memory, Linux should end this process and not the run
        Path("/proc/self/oom_score_adj").write_text("1000")
    wake_quietly()
    try:
        _accept(Link(Connection(int(sys.argv[1]))), _serve_loader)
    finally:
        os._exit(0)  # the training process has ended, or has no loader left


def _accept(link: Link, serve: Callable[[Link], None]) -> None:
    while True:  # until the other side closes it
        Thread(target=serve, args=(link.accept(),), daemon=True).start()


def _serve_loader(link: Link) -> None:
    def load() -> None:
        with _importing:
            link.counterparts = Counterparts(link.receive()[1])
            warnings.showwarning = _note  # not before, as the imports have warned at home too
            warnings.simplefilter("always")  # the filters at home decide

    _reply(link, load)
    _accept(link, _serve_worker)


def _serve_worker(link: Link) -> None:
    serving.link = link
    while True:  # until the connection is closed, and so replying fails
        _reply(link, lambda: link.receive()())


def _reply(link: Link, work: Callable[[], Any]) -> None:
    try:
        result, noted = work(), []
        with suppress(IndexError):
            while True:
                noted.append(_warnings.popleft())
        link.send((DONE, (result, noted)))
    except Exception:
        link.send((FAILED, traceback.format_exc()))


def _note(message: Any, category: Any, filename: str, lineno: int, *_: Any, **__: Any) -> None:
    frames = (each for each, _ in traceback.walk_stack(None) if each.f_code.co_filename == filename)
    module = next((each.f_globals.get("__name__") for each in frames), __name__)
    _warnings.append((str(message), category, filename, lineno, module))


if __name__ == "__main__":
    main()
