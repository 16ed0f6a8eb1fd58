"""A row's image, text and padding spans, from left to right, for plots and pages."""

from typing import NamedTuple

from vlmpack.planning import Sizes
from vlmpack.planning.jit import Ints

IMAGE, TEXT, MIXED, PADDING = "image tokens", "text tokens", "sample (text and images)", "padding"
_MAX_SAMPLES_DRAWN = 64


class RowPart(NamedTuple):
    kind: str
    start: int
    tokens: int


def row_parts(sizes: Sizes, samples: Ints, width: int) -> list[RowPart]:
    """Each sample's image and text tokens, then the padding. A crowded row gives only totals."""
    row = sizes.take(samples)
    if row.image_tokens is not None:
        images = row.image_tokens.clip(max=row.tokens)
        columns = {IMAGE: images, TEXT: row.tokens - images}
    else:
        columns = {MIXED: row.tokens * row.has_image(), TEXT: row.tokens * ~row.has_image()}
    if len(row) > _MAX_SAMPLES_DRAWN:
        columns = {kind: column.sum(keepdims=True) for kind, column in columns.items()}
    lengths = [
        pair
        for sample in zip(*columns.values(), strict=True)
        for pair in zip(columns, map(int, sample), strict=True)
    ]
    parts, start = [], 0
    for kind, tokens in [*lengths, (PADDING, width - int(row.tokens.sum()))]:
        if tokens:
            parts.append(RowPart(kind, start, tokens))
            start += tokens
    return parts
