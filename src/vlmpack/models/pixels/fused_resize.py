"""Several Lanczos resizes in a row, without making the large image between them.

Idefics3 enlarges an image and then shrinks it. That blurs it twice and clips the filter's overshoot
in between, so one direct resize can differ by over a grey level. Here every horizontal step runs on
a strip of 16 rows that stays in the CPU's cache, and then every vertical step. If almost nothing
would be clipped, as in most photos, the steps are linear and are combined into one filter.

The inner loops are LLVM vector code. Plain Numba takes 1.6 to 1.9 times as long to resize untiled
COCO and MATH-Vision images for SmolVLM, and 1.2 to 1.4 times as long for tiled ones.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray
from PIL.Image import Resampling

from vlmpack.models.encoding.image_layout import Pixels
from vlmpack.models.pixels.image_ops import compact, resize
from vlmpack.planning.jit import compiled, inlined

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]
Steps = tuple[Indices, Indices, Floats]

_intrinsic: Callable[[Any], Any] = intrinsic  # its first parameter is not the caller's
_STRIP = 16
_LANES = 3 * _STRIP
_LOBES = 3
_TABLE_STEPS = 1024
_ENLARGEMENT = 2  # enlarging further adds no detail and hardly changes what is clipped
_SMALL_IMAGE = 512 * 512
_PROBES = 1024
_SHARPEST = 3.5
_RINGING = 0.15  # about how far the Lanczos filter overshoots an edge, as a fraction of the step
_MOST_CLIPPED = 0.8  # grey levels, on average
_NEGLIGIBLE_WEIGHT = 1e-3
_DISTANCES = np.arange((_LOBES + 2) * _TABLE_STEPS) / _TABLE_STEPS
_LANCZOS = np.sinc(_DISTANCES) * np.sinc(_DISTANCES / _LOBES) * (_DISTANCES < _LOBES)


def resize_chain(image: Pixels, shapes: Sequence[tuple[int, int]], resample: int) -> Pixels:
    """Close to resizing `image` to each (height, width) in turn."""
    image = compact(image)
    height, width = image.shape[:2]
    first, last = shapes[0], shapes[-1]
    enlarged = first[0] >= _ENLARGEMENT * height and first[1] >= _ENLARGEMENT * width
    if enlarged and all(last[0] >= shape[0] and last[1] >= shape[1] for shape in shapes):
        return resize(image, *last, resample)
    shrinks = last[0] < first[0] or last[1] < first[1]
    worth_it = shrinks and first[0] * first[1] > _SMALL_IMAGE
    if worth_it and resample == Resampling.LANCZOS:
        if enlarged and _clipped_ringing(image) < _MOST_CLIPPED:
            return _by_axis(image, shapes, linear=True)
        if _clips_alike_by_axis(image, first):
            return _by_axis(image, shapes, linear=False)
    for shape in shapes:
        image = resize(image, *shape, resample)
    return image


def _clips_alike_by_axis(image: Pixels, middle: tuple[int, int]) -> bool:
    # One axis at a time clips in another order than the processor. The difference shows on dense
    # text and hatching, and shrinks as the enlargement grows.
    coarseness = min(max(image.shape[:2]) / max(middle), 1 / _ENLARGEMENT)
    return bool(_sharp_corners(image) * coarseness < _SHARPEST)


def _by_axis(image: Pixels, shapes: Sequence[tuple[int, int]], *, linear: bool) -> Pixels:
    for axis in (1, 0):  # each pass works along lines, and transposes its result
        first, last = image.shape[1], shapes[-1][axis]
        limit = _ENLARGEMENT * max(first, last)
        lengths = (first, *(min(shape[axis], limit) for shape in shapes))
        out = np.empty((last, len(image), 3), np.uint8)
        steps = _steps(lengths)
        _resample_lines(image, out, *(_as_one_step(*steps) if linear else steps))
        image = out
    return image


def _steps(lengths: tuple[int, ...]) -> Steps:
    """Where each step ends, and a row for each output pixel: its (first, count) and weights."""
    pairs = [pair for pair in pairwise(lengths) if pair[0] != pair[1]]
    ends = np.cumsum([0, *(after for _, after in pairs)])
    taps = max((int(2 * _LOBES * max(a / b, 1)) + 2 for a, b in pairs), default=1)
    windows, weights = np.empty((ends[-1], 2), np.int64), np.empty((ends[-1], taps), np.float32)
    for (before, _), (start, end) in zip(pairs, pairwise(ends), strict=True):
        _fill_filters(before, windows[start:end], weights[start:end], _LANCZOS)
    return ends, windows, weights


def _as_one_step(ends: Indices, windows: Indices, weights: Floats) -> Steps:
    if len(ends) < 3:
        return ends, windows, weights
    filters = [(windows[start:end], weights[start:end]) for start, end in pairwise(ends)]
    windows, weights = reduce(lambda first, second: _multiply(*first, *second), filters)
    return np.array([0, len(windows)]), windows, weights


@compiled
def _multiply(
    inner: Indices, inner_weights: Floats, outer: Indices, outer_weights: Floats
) -> tuple[Indices, Floats]:
    """The windows and weights of the `inner` filters followed by the `outer` ones."""
    windows = np.empty_like(outer)
    for at in range(len(outer)):
        last = outer[at, 0] + outer[at, 1] - 1
        windows[at, 0] = inner[outer[at, 0], 0]
        windows[at, 1] = inner[last, 0] + inner[last, 1] - windows[at, 0]
    weights = np.zeros((len(outer), windows[:, 1].max()), np.float32)
    for at in range(len(outer)):
        row = weights[at]
        for tap in range(outer[at, 1]):
            middle = outer[at, 0] + tap
            start = inner[middle, 0] - windows[at, 0]
            for k in range(inner[middle, 1]):
                row[start + k] += outer_weights[at, tap] * inner_weights[middle, k]
        first, end = 0, windows[at, 1]
        while abs(row[first]) < _NEGLIGIBLE_WEIGHT and first + 1 < end:
            first += 1
        while abs(row[end - 1]) < _NEGLIGIBLE_WEIGHT and first + 1 < end:
            end -= 1
        total = row[first:end].sum()
        for k in range(end - first):
            row[k] = row[first + k] / total
        windows[at, 0], windows[at, 1] = windows[at, 0] + first, end - first
    return windows, weights


@compiled
def _fill_filters(
    length: int, windows: Indices, weights: Floats, table: NDArray[np.float64]
) -> None:
    scale = length / len(windows)
    stretch = max(scale, 1.0)
    steps = _TABLE_STEPS / stretch
    for at in range(len(windows)):
        centre = (at + 0.5) * scale
        first = max(int(centre - _LOBES * stretch + 0.5), 0)
        count = min(int(centre + _LOBES * stretch + 0.5), length) - first
        windows[at, 0], windows[at, 1] = first, count
        total = 0.0
        for tap in range(count):
            weight = table[int(abs(first + tap + 0.5 - centre) * steps + 0.5)]
            weights[at, tap] = weight
            total += weight
        factor = np.float32(1 / total)
        for tap in range(count):
            weights[at, tap] *= factor


@_intrinsic
def _filter(
    _: Any, source: Any, first: Any, count: Any, weights: Any, row: Any, out: Any, at: Any
) -> Any:
    """`out[at] = clip(weights[row, :count] @ source[first : first + count], 0, 255)`.

    Numba's own loops keep the sums in memory, not in registers, and make the resize about 1.7
    times slower.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector = ir.VectorType(ir.FloatType(), _STRIP)
        zeros, whites = (ir.Constant(vector, [level] * _STRIP) for level in (0.0, 255.0))
        lane_zero = ir.Constant(ir.VectorType(ir.IntType(32), _STRIP), None)

        def item(argument: int, *index: Any) -> Any:
            kind = signature.args[argument]
            array = context.make_array(kind)(context, builder, values[argument])
            return cgutils.get_item_pointer(context, builder, kind, array, index)

        def thirds(argument: int, line: Any) -> list[Any]:
            starts = [item(argument, line, line.type(third * _STRIP)) for third in range(3)]
            return [builder.bitcast(start, vector.as_pointer()) for start in starts]

        totals = [cgutils.alloca_once_value(builder, zeros) for _ in range(3)]
        with cgutils.for_range(builder, values[2]) as tap:
            weight = builder.load(item(3, values[4], tap.index))
            weight = builder.insert_element(zeros, weight, ir.IntType(32)(0))
            weight = builder.shuffle_vector(weight, zeros, lane_zero)
            inputs = thirds(0, builder.add(values[1], tap.index))
            for total, pixels in zip(totals, inputs, strict=True):
                term = builder.fmul(weight, builder.load(pixels, align=4), flags=["contract"])
                builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        for total, target in zip(totals, thirds(5, values[6]), strict=True):
            result = builder.load(total)
            result = builder.select(builder.fcmp_ordered(">", result, zeros), result, zeros)
            result = builder.select(builder.fcmp_ordered("<", result, whites), result, whites)
            builder.store(result, target, align=4)

    index = types.int64
    return types.none(source, index, index, weights, index, out, index), generate


@_intrinsic
def _copy(_: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> Any:
    """Copy bytes between flat arrays. With a constant count this is a move or two."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def address(argument: int) -> Any:
            array = context.make_array(signature.args[argument])(context, builder, values[argument])
            return builder.gep(array.data, [values[argument + 1]])

        cgutils.raw_memcpy(builder, address(0), address(2), values[4], 1)

    index = types.int64
    return types.none(target, index, source, index, index), generate


@compiled
def _resample_lines(
    image: Pixels, result: Pixels, ends: Indices, windows: Indices, weights: Floats
) -> None:
    lines, length, resized = image.shape[0], image.shape[1], result.shape[0]
    pixels, out = image.reshape(-1), result.reshape(-1)
    longest = length
    for step in range(1, len(ends)):
        longest = max(longest, ends[step] - ends[step - 1])
    strip = np.zeros(longest * _LANES + 1, np.uint8)
    spare = np.empty(2 * longest * _LANES + 16, np.float32)
    skip = (64 - spare.ctypes.data % 64) // 4  # so that no load straddles two cache lines
    both = spare[int(skip) :][: 2 * longest * _LANES].reshape(2, longest, _LANES)
    source, target = both[0], both[1]
    for top in range(0, lines, _STRIP):
        height = min(_STRIP, lines - top)
        # Four bytes move faster than three, and the next pixel overwrites the extra one.
        for x in range(length - 1):
            for y in range(_STRIP):
                line = top + min(y, height - 1)
                _copy(strip, x * _LANES + 3 * y, pixels, 3 * (line * length + x), 4)
        for y in range(height):
            _copy(strip, (length - 1) * _LANES + 3 * y, pixels, 3 * ((top + y + 1) * length - 1), 3)
        flat = source.reshape(-1)
        for at in range(length * _LANES):
            flat[at] = strip[at]

        for step in range(1, len(ends)):
            start = ends[step - 1]
            for row in range(start, ends[step]):
                _filter(source, windows[row, 0], windows[row, 1], weights, row, target, row - start)
            source, target = target, source

        flat = source.reshape(-1)
        for at in range(resized * _LANES):
            strip[at] = np.int32(flat[at] + np.float32(0.5))
        for x in range(resized):
            if height == _STRIP:
                _copy(out, 3 * (x * lines + top), strip, x * _LANES, _LANES)
            else:
                _copy(out, 3 * (x * lines + top), strip, x * _LANES, 3 * height)


@inlined
def _probe(number: int, height: int, width: int) -> tuple[int, int]:
    """A pixel to sample. Golden-ratio steps cover the image evenly and follow no grid in it."""
    return number * height // _PROBES, (number * 40503 & 0xFFFF) * width >> 16


@compiled
def _sharp_corners(image: Pixels) -> float:
    """The mean strength of hard slanted edges."""
    height, width = image.shape[0] - 1, image.shape[1] - 1
    if height == 0 or width == 0:
        return 0.0
    total = 0
    for probe in range(_PROBES):
        y, x = _probe(probe, height, width)
        strongest = 0
        for channel in range(3):
            above = np.int64(image[y, x, channel]) - image[y, x + 1, channel]
            below = np.int64(image[y + 1, x, channel]) - image[y + 1, x + 1, channel]
            strongest = max(strongest, abs(above - below))
        total += strongest if strongest > 64 else 0
    return total / _PROBES


@compiled
def _clipped_ringing(image: Pixels) -> float:
    """An estimate of the mean overshoot past black or white."""
    height, width = image.shape[0] - 1, image.shape[1] - 1
    if height == 0 or width == 0:
        return 0.0
    total = 0.0
    for probe in range(_PROBES):
        y, x = _probe(probe, height, width)
        for channel in range(3):
            here = np.int64(image[y, x, channel])
            for other in (np.int64(image[y, x + 1, channel]), np.int64(image[y + 1, x, channel])):
                ringing = _RINGING * abs(here - other)
                total += max(ringing - min(here, other), 0.0)
                total += max(ringing - (255 - max(here, other)), 0.0)
    return total / (3 * _PROBES)
