"""Starting the helper, and calling functions in it. All the loaders of a process share one.

It is a plain subprocess, because multiprocessing would run the user's script again, and loky
refuses a daemonic parent.
"""

import os
import subprocess
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from typing import Any, TypeVar, cast

from vlmpack.errors import BadRecordError, Stopped
from vlmpack.loading.helper.wire import ASKED, DONE, FAILED, Link, snapshot
from vlmpack.threads import wake_quietly

T = TypeVar("T")

_running: weakref.WeakSet["_Helper"] = weakref.WeakSet()


class HelperError(Exception):
    """The helper could not do a job. It never reaches the user, as the job is then done here."""


class _Helper:
    """It ends with its last session, or with this process.

    multiprocessing's processes would run the user's script again, and like loky's they
    refuse a daemonic parent.
    """

    def __init__(self) -> None:
        ours, theirs = Pipe()
        self.link = Link(ours)
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.server", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""},
                process_group=0,  # a script may handle Ctrl-C or another signal, and go on
            )
        self.end = weakref.finalize(self, _end, self.process)
        _running.add(self)


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with suppress(subprocess.TimeoutExpired):  # it may be stuck on a lost disk
        process.wait(1)


def end_helpers() -> None:
    for helper in list(_running):
        helper.end()


class Session:
    """The helper's copy of what one loader's jobs share. Safe to call from several threads.

    Making one takes seconds if the helper has yet to import its libraries.
    """

    def __init__(self, shared: Any, stays: Callable[[Any], bool]) -> None:
        with _as_helper_error():
            parts, counterparts = snapshot(shared, stays)
            alive = (each for each in list(_running) if each.process.poll() is None)
            self.helper = next(alive, None) or _Helper()
            self._link, self._idle = self.helper.link.branch(), list[Link]()
            self._link.counterparts = counterparts
            self._link.write(parts)
            _result(*self._link.receive())
            self._link.free_file()

    def call(self, function: Callable[[], T], *, pin: bool = False) -> T:
        """The function's result, with its warnings issued here. Call it on a worker thread.

        Raises:
            HelperError: It or its result does not pickle, it raised, or the helper has died. The
                errors of what it calls `at_home` are raised as they are.
        """
        with _as_helper_error():
            try:
                link = self._idle.pop()
            except IndexError:
                link = self._link.branch()
        wake_quietly()
        request: Any = function
        while True:
            with _as_helper_error():
                link.send(request)
                kind, value = link.receive(pin=pin)
            if kind != ASKED:
                self._idle.append(link)
                return cast(T, _result(kind, value))
            try:
                request = DONE, value()
            except BadRecordError as error:  # which may be skipped
                request = FAILED, error


def _result(kind: int, value: Any) -> Any:
    if kind == FAILED:
        raise HelperError(value)
    result, noted = value
    for message, category, filename, line, module in noted:
        shown = vars(sys.modules.get(module, sys)).setdefault("__warningregistry__", {})
        warnings.warn_explicit(message, category, filename, line, module, shown)
    return result


@contextmanager
def _as_helper_error() -> Iterator[None]:
    try:
        yield
    except (HelperError, Stopped):
        raise
    except Exception as error:  # pickling can raise anything
        raise HelperError(repr(error)) from None
