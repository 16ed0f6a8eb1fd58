"""What a family knows about each kind of media: its tokens, its layout and its model arguments."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from vlmpack.errors import BadRecordError
from vlmpack.models.encoding.image_layout import ImageLayout, Picture, Pixels
from vlmpack.models.options import CollateOptions
from vlmpack.models.seams import Seam
from vlmpack.sample import SIZE_TYPES, MediaSize

Decode = Callable[[Sequence[int]], Iterator[Pixels]]  # from the numbers of frames, those frames


def _only_frame(decode: Decode, layout: Callable[[], Any]) -> Pixels:
    (pixels,) = decode([0])
    return pixels


class MediaAdapter(NamedTuple):
    """The chat template writes `placeholder` for a part, and the model fills runs of `token`.

    The functions are called as `Family`'s `layout`, `image_arguments` and `dummy` are. `take`
    makes a part's pixels, given functions that decode its frames and that give its layout.
    """

    token: str
    placeholder: str
    layout: Callable[..., ImageLayout]
    arguments: Callable[[Sequence[Sequence[Picture]], CollateOptions], dict[str, Any]]
    dummy: Callable[[], Picture]
    take: Callable[[Decode, Callable[[], Any]], Pixels] = _only_frame
    seam: Seam = Seam()


def adapted_layout(
    adapters: Mapping[str, MediaAdapter], kind: str, size: MediaSize, alone: bool
) -> ImageLayout:
    """The layout from the adapter for `kind`, or else a BadRecordError."""
    if kind not in adapters:
        raise BadRecordError(
            "unsupported media",
            f"vlmpack gives this model no {kind}; take it out, or name its field in ignore_fields",
        )
    size = SIZE_TYPES[kind](*size)
    try:
        return adapters[kind].layout(size, alone=alone)
    except BadRecordError:
        raise
    except (ValueError, ArithmeticError) as error:
        raise BadRecordError(
            f"{kind} shape refused",
            f"the processor cannot take {size[0]} x {size[1]} pixels ({error}); "
            f"crop or pad the {kind}",
        ) from error


def check_setting_names(names: Iterable[str], known: Collection[str]) -> None:
    """Raise BadRecordError for a source's or a record's setting that the model lacks."""
    if name := min(set(names).difference(known), default=None):
        raise BadRecordError(
            "image setting not supported",
            f"this model has no {name} for a source or a record (it has "
            f"{', '.join(known) or 'none'}); leave the option out, or pass "
            f"ignore_fields=[{name!r}] if records set it",
        )
