"""Numba decorators for all compiled loops, and the array types that the planner's take."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.integer[Any]]
Flags: TypeAlias = NDArray[np.bool_]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def compiled(function: _Function, **options: Any) -> _Function:
    """Compile on first use, and cache the machine code on disk where that is possible.

    Each combination of dtypes compiles again, so callers pass int32 for arrays that grow with the
    samples and int64 for the rest.
    """
    options |= {"nogil": True, "error_model": "numpy"}
    try:
        return cast(_Function, numba.njit(function, cache=True, **options))
    except RuntimeError:  # Neither the package's folder nor the home folder can be written.
        return cast(_Function, numba.njit(function, **options))


def inlined(function: _Function) -> _Function:
    """`compiled`, and copied into each compiled caller."""
    return compiled(function, inline="always")


def helper(function: _Function) -> _Function:
    """For a function called only from compiled code. With no Python wrapper, it compiles sooner."""
    # Helpers allocate nothing, so turn off reference counting, which would dominate their time.
    return register_jitable(error_model="numpy", _nrt=False)(function)


def _prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        # For a read, into every level of the cache, of data.
        builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])

    return numba.void(array, numba.int64), emit


prefetch = cast(Callable[[NDArray[Any], Any], None], intrinsic(_prefetch))
"""In compiled code, starts to fetch `array[index]` into the cache. Any index is harmless."""

wide = cast(Callable[[Any], int], np.int64)
"""Casts to int64 in compiled code, so that a helper is compiled for one type only."""


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    """A contiguous view. Numba would compile again for an array that is writeable or strided."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def offsets_of(counts: Ints) -> Ints:
    """Prefix sums from 0: where each group starts, and then where the last one ends."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets
