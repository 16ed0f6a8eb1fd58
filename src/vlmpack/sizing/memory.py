"""The peak memory of some work: a GPU's own count, or on a CPU that of the tensors."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vlmpack.models.calling import is_out_of_memory


@contextmanager
def capped(device: torch.device, limit: float) -> Iterator[None]:
    """Make a GPU's allocator fail at `limit` bytes. A full card would fail other programs too."""
    if device.type != "cuda":
        yield
        return
    before = torch.cuda.get_per_process_memory_fraction(device)
    _, total = torch.cuda.mem_get_info(device)
    torch.cuda.set_per_process_memory_fraction(min(limit / total, before), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)
        torch.cuda.empty_cache()


class _TensorBytes(TorchDispatchMode):
    """Counts live storages, and stops the work at a limit, as running out of memory would."""

    def __init__(self, held: Iterable[torch.Tensor], limit: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._live: dict[int, Any] = {}
        self._limit, self._now, self.peak = limit, 0, 0
        for tensor in held:
            self._add(tensor)

    def _add(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._live:
            size = storage.nbytes()
            self._live[key] = weakref.ref(storage, lambda _: self._remove(key, size))
            self._now += size
            self.peak = max(self.peak, self._now)

    def _remove(self, key: int, size: int) -> None:
        del self._live[key]
        self._now -= size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for each in result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, torch.Tensor) and not each.is_sparse:
                self._add(each)
        if self.peak > self._limit:
            raise torch.OutOfMemoryError
        return result


def peak_bytes(
    work: Callable[[], object], device: torch.device, held: Iterable[torch.Tensor], limit: float
) -> int | None:
    """None if it passes `limit`. `held` are the tensors that exist already."""
    try:
        if device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)
            work()
            peak = torch.cuda.max_memory_reserved(device)
        else:
            with _TensorBytes(held, limit) as counter:
                work()
            peak = counter.peak
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return None
    return peak if peak <= limit else None
