"""Values between the training process and its helper.

A `Connection` would copy large arrays with the GIL held, and torch's shared tensors take room in
/dev/shm and a descriptor each. So they go through one file in memory for each connection, from
which the kernel copies them straight into their places, pinned if need be.

What every job needs is sent once, as a snapshot. From then on each of its objects has a counterpart
in the other process, and is sent as a number. That of an object that stays behind is a `HomeProxy`.
"""

import io
import os
import pickle
import tempfile
import threading
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from operator import methodcaller
from types import BuiltinFunctionType, FunctionType
from typing import Any, TypeVar, cast
from weakref import WeakSet

import numpy as np
import torch
from PIL import ExifTags, Image

from vlmpack.threads import pause

T = TypeVar("T")

DONE, FAILED, ASKED = range(3)  # what a reply is: a result, an error, or a call to make at home

_LARGE_BYTES = 64 << 10  # a smaller array is quicker to copy than to read by itself
_NO_COUNTERPARTS = (type, FunctionType, BuiltinFunctionType, np.ndarray, torch.Tensor)

serving = threading.local()  # in the helper, `link` is that of the thread's job
_links: WeakSet["Link"] = WeakSet()


class Counterparts:
    def __init__(self, objects: Sequence[Any] = ()) -> None:
        self.objects = objects
        self.numbers = {id(each): number for number, each in enumerate(objects)}


class Link:
    """One end of a connection, for one thread at a time. The two ends take turns to send."""

    def __init__(
        self, end: Connection, counterparts: Counterparts | None = None, file: Any = None
    ) -> None:
        self._end, self.counterparts, self._file = end, counterparts or Counterparts(), file
        _links.add(self)

    def branch(self) -> "Link":
        """A new connection, whose other end comes out of the other side's `accept`."""
        ours, theirs = Pipe()
        link = Link(ours, self.counterparts, _memory_file())
        with theirs:
            send_handle(self._end, theirs.fileno(), 0)
            send_handle(ours, link._file.fileno(), 0)
        os.set_blocking(ours.fileno(), True)  # which a script's default socket timeout has undone
        return link

    def accept(self) -> "Link":
        end = Connection(recv_handle(self._end))
        return Link(end, self.counterparts, io.FileIO(recv_handle(end), "r+"))

    def send(self, value: Any) -> None:
        self.write(_Pickler(self.counterparts).parts(value))

    def write(self, parts: Sequence[Any]) -> None:
        self._copy(os.pwritev, parts[1:])
        self._end.send((parts[0], list(map(len, parts[1:]))))

    def receive(self, *, pin: bool = False) -> Any:
        """With `pin`, the value's tensors are in pinned memory."""
        data, sizes = self._end.recv()
        pause()  # a thread that was left behind must not go on into native code
        pinned = [torch.empty(n, dtype=torch.uint8, pin_memory=True) for n in sizes if pin]
        buffers = [each.numpy() for each in pinned] or [np.empty(n, np.uint8) for n in sizes]
        self._copy(os.preadv, buffers)
        unpickler = _Unpickler(io.BytesIO(data), buffers=buffers)
        by_address = {each.data_ptr(): each for each in pinned} if pin else None
        unpickler.given = {_counterpart: self.counterparts, _tensor: by_address}
        return unpickler.load()

    def _copy(self, call: Callable[[int, list[Any], int], int], buffers: Sequence[Any]) -> None:
        at = 0
        for buffer in buffers:
            rest = memoryview(buffer)
            while rest:
                if not (count := call(self._file.fileno(), [rest], at)):
                    raise EOFError("the file of large arrays ends early")
                rest, at = rest[count:], at + count

    def free_file(self) -> None:
        self._file.truncate(0)

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()


def _memory_file() -> Any:
    if hasattr(os, "memfd_create"):  # not on macOS
        return io.FileIO(os.memfd_create("vlmpack"), "r+")
    return tempfile.TemporaryFile(buffering=0)


def _close_inherited() -> None:
    """Or a forked process could take its parent's replies, and would keep its helper alive."""
    for link in list(_links):
        link._end.close()
        link.__del__()


os.register_at_fork(after_in_child=_close_inherited)


def at_home(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function in the training process, whichever process this is."""
    if (link := getattr(serving, "link", None)) is None:
        return function(*arguments)
    link.send((ASKED, partial(function, *arguments)))
    kind, value = link.receive()
    if kind == FAILED:
        raise value
    return cast(T, value)


class HomeProxy:
    """It has an object's texts and numbers, and calls it and its methods at home."""

    def __init__(self, facts: dict[str, Any], methods: list[str]) -> None:
        vars(self).update(facts | {name: partial(self._call, name) for name in methods})

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._call("__call__", *arguments, **keywords)

    def _call(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        return at_home(methodcaller(name, *arguments, **keywords), self)


def snapshot(shared: Any, stays: Callable[[Any], bool]) -> tuple[list[Any], Counterparts]:
    """A message of `shared` and the list of all the objects in it, and those objects."""
    pickler = _SnapshotPickler(stays)
    parts = pickler.parts((shared, pickler.seen))  # `seen` is full by the time it is pickled
    return parts, Counterparts(pickler.seen)


class _Pickler(pickle.Pickler):
    def __init__(self, counterparts: Counterparts) -> None:
        self._counterparts, self._file, self._large = counterparts, io.BytesIO(), list[memoryview]()
        super().__init__(self._file, 5, buffer_callback=partial(_set_aside, self._large))

    def parts(self, value: Any) -> list[Any]:
        """The pickle, and then the bytes of each large array."""
        self.dump(value)
        return [self._file.getvalue(), *self._large]

    def reducer_override(self, value: Any) -> Any:
        if (number := self._counterparts.numbers.get(id(value))) is not None:
            return _counterpart, (number,)
        if isinstance(value, torch.Tensor):
            plain = torch.Tensor.as_subclass(value, torch.Tensor)
            is_unknown = plain.dtype == torch.bfloat16  # to NumPy
            array = (plain.view(torch.int16) if is_unknown else plain).numpy()
            return _tensor, (array, plain.dtype, type(value))
        if isinstance(value, Image.Image) and not _pickles_whole(value):
            raise pickle.PicklingError("a copy of a PIL image could lose its palette or rotation")
        return NotImplemented


class _SnapshotPickler(_Pickler):
    def __init__(self, stays: Callable[[Any], bool]) -> None:
        super().__init__(Counterparts())
        self._stays, self.seen = stays, list[Any]()

    def reducer_override(self, value: Any) -> Any:
        if (stays := self._stays(value)) or not isinstance(value, _NO_COUNTERPARTS):
            self.seen.append(value)
        if not stays:
            return super().reducer_override(value)
        owners = (*reversed(type(value).__mro__), value)
        found = {k: v for each in owners for k, v in getattr(each, "__dict__", {}).items()}
        public = {name: each for name, each in found.items() if not name.startswith("_")}
        facts = {name: each for name, each in public.items() if type(each) in (str, int, bool)}
        return HomeProxy, (facts, [name for name, each in public.items() if callable(each)])


class _Unpickler(pickle.Unpickler):
    given: dict[Any, Any]  # the first argument of `_counterpart` and of `_tensor`

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return partial(found, self.given[found]) if found in (_counterpart, _tensor) else found


def _counterpart(counterparts: Counterparts, number: int) -> Any:
    return counterparts.objects[number]


def _tensor(
    pinned: dict[int, torch.Tensor] | None, array: np.ndarray, dtype: torch.dtype, kind: Any
) -> torch.Tensor:
    """`pinned` has the large buffers by their addresses."""
    found = torch.from_numpy(array)
    if pinned is not None:
        # Only through the buffer's own storage does torch know when a queued copy is done with it.
        whole, shape = pinned.get(found.data_ptr()), (found.shape, found.stride())
        found = found.pin_memory() if whole is None else whole.view(dtype).as_strided(*shape)
    found = found if found.dtype == dtype else found.view(dtype)
    return found if kind is torch.Tensor else found.as_subclass(kind)


def _set_aside(large: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    """Whether the buffer goes into the pickle itself."""
    if not (is_small := len(raw := buffer.raw()) < _LARGE_BYTES):
        large.append(raw)
    return is_small


def _pickles_whole(image: Image.Image) -> bool:
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    return image.mode in ("RGB", "RGBA", "L") and orientation == 1 and image.format != "TIFF"
