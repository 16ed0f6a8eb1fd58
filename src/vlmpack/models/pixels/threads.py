"""Keep PyTorch from starting a thread pool in each of the loader's workers."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch


@cache
def _openmp_setter() -> Callable[[int], object] | None:
    # torch.set_num_threads also sets the default for threads yet to start; OpenMP's own call
    # changes the calling thread only. The look-up searches the libraries that torch links to.
    try:
        return ctypes.CDLL(torch._C.__file__).omp_set_num_threads
    except (OSError, AttributeError):
        return None


@contextmanager
def single_threaded() -> Iterator[None]:
    """Run this thread's PyTorch operations on this thread alone."""
    setter = _openmp_setter()
    before = torch.get_num_threads()  # also makes torch set up this thread now, not later
    if setter is None or before == 1:
        yield
        return
    setter(1)
    try:
        yield
    finally:
        setter(before)
