"""What a family knows about each kind of media: its tokens, its layout and its model arguments."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from vlmpack.errors import BadRecordError
from vlmpack.models.encoding.image_layout import ImageLayout, Picture, Pixels
from vlmpack.models.options import CollateOptions
from vlmpack.sample import SIZE_TYPES, MediaSize


class MediaAdapter(NamedTuple):
    """The chat template writes `placeholder` for a part, and the model fills runs of `token`.

    `layout` and `arguments` are called as `Family.layout` and `Family.image_arguments` are.
    """

    token: str
    placeholder: str
    size_of: Callable[[Pixels], MediaSize]
    layout: Callable[..., ImageLayout]
    arguments: Callable[[Sequence[Sequence[Picture]], CollateOptions], dict[str, Any]]


def adapted_layout(
    adapters: Mapping[str, MediaAdapter], kind: str, size: MediaSize, alone: bool
) -> ImageLayout:
    """The layout from the adapter for `kind`, or else a BadRecordError."""
    if kind not in adapters:
        raise BadRecordError(
            "unsupported media", f"vlmpack gives this model no {kind}; take it out"
        )
    size = SIZE_TYPES[kind](*size)
    try:
        return adapters[kind].layout(size, alone=alone)
    except BadRecordError:
        raise
    except (ValueError, ZeroDivisionError) as error:
        raise BadRecordError(
            f"{kind} shape refused",
            f"the processor cannot take {size.width} x {size.height} pixels ({error}); "
            f"crop or pad the {kind}",
        ) from error
