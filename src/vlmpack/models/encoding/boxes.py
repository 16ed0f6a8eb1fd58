"""Boxes and points, in the coordinates and the notation that a model was trained on."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from vlmpack.errors import BadRecordError
from vlmpack.notices import Notice
from vlmpack.questions import Clue, Question, Remedy
from vlmpack.sample import SIZE_TYPES, Box, ImageSize, Sample, Turn, media_numbering

_NUMBER = r"-?[0-9]+(?:\.[0-9]+)?"
_IN_JSON = re.compile(
    rf"""(["'](?:bbox|point)_2d["']\s*:\s*)(\[[\[\],\s]*{_NUMBER}[-0-9.,\s\[\]]*\])"""
)
_LIST = re.compile(r"\[[^\[\]]*\]")
# The kinds of media that a box can lie in. A box numbers its part among those.
SEEN = {kind for kind, size in SIZE_TYPES.items() if "width" in size._fields}
_PLACEHOLDER = re.compile(r"""(["']\s*:\s*["']?)?<(bbox|ref-object):([0-9]+)>""")
_ANY_NOTATION = re.compile(
    r"""<(?:\|?(?:b?box|quad|point)|loc[0-9_])"""
    r"""|(?:box|point|_2d|coordinates?|position)s?["']: ?["']?[\[(]+ ?[0-9]"""
    rf"|\[{_NUMBER}(?:, ?{_NUMBER}){{3}}\]|\([0-9]+, ?[0-9]+\), ?\([0-9]+, ?[0-9]+\)"
)
_BY_CHANCE = 4  # records
_NOT_THE_MODELS = "Some bbox_2d or point_2d in answers are impossible in the model's coordinates."
_EITHER = (
    "The bbox_2d or point_2d in answers may be in the model's coordinates, or pixels of the images "
    "as they are stored, which point elsewhere."
)
_ANSWERS = (
    Remedy("train on them as they are", rescale_boxes=False),
    Remedy("convert them from the image's own pixels or shares", rescale_boxes=True),
)


@dataclass(frozen=True, kw_only=True)
class BoxStyle:
    """Coordinates run from 0 to `extent`, or are pixels of the resized image if it is None.

    A style `is_native` if the model was trained on it, so that other coordinates are in doubt.
    """

    extent: int | None = 1000
    y_first: bool = False
    box: str = "[{}, {}, {}, {}]"
    point: str = "[{}, {}]"
    ref: str = "{}"
    is_native: bool = True


class Frame(NamedTuple):
    """An image's own size, and its size in the model's coordinates."""

    own: ImageSize
    seen: ImageSize

    def scaled(self, values: Sequence[float], *, in_shares: bool = False) -> list[int]:
        own = (1, 1) if in_shares else self.own
        return [round(v / own[at % 2] * self.seen[at % 2]) for at, v in enumerate(values)]

    def differs(self, *, shrinks: bool) -> bool:
        """Whether its own pixels could pass for the model's coordinates, and point elsewhere.

        Pixels of a large image soon show themselves, unless the model only `shrinks` it a little.
        """
        ratios = [own / seen for own, seen in zip(self.own, self.seen, strict=True)]
        return any(abs(each - 1) > 0.01 for each in ratios) if shrinks else min(ratios) < 0.8

    def shares(self, values: Sequence[float]) -> tuple[float, ...]:
        return tuple(value / self.seen[at % 2] for at, value in enumerate(values))


def points_at_media(sample: Sample) -> bool:
    """Whether an answer says where something is, in any of the usual notations."""
    if sample.boxes:
        return True
    answers = [turn for turn in sample.turns + sample.rejected if turn.role == "assistant"]
    texts = [text for turn in answers for text in _texts(turn)]
    # Every notation has a bracket, and looking for those is far quicker.
    return any(_ANY_NOTATION.search(t) for t in texts if "<" in t or "[" in t or "(" in t)


def has_json_boxes(sample: Sample) -> bool:
    return any(
        "_2d" in text and _IN_JSON.search(text)
        for turn in (*sample.turns, *sample.rejected)
        if turn.role == "assistant"
        for text in _texts(turn)
    )


def with_boxes(sample: Sample, frames: Sequence[Frame], style: BoxStyle, rescale: bool) -> Sample:
    """The sample with its placeholders filled, and on request its JSON boxes rescaled."""

    def filled(match: re.Match[str]) -> str:
        key, kind, number = match[1] or "", match[2], int(match[3])
        if number >= len(sample.boxes if kind == "bbox" else sample.refs):
            return match[0]
        own = BoxStyle() if key else style  # JSON has no place for a model's own notation
        if kind == "ref-object":
            return key + own.ref.format(sample.refs[number])
        values = _scaled(sample.boxes[number], frames)
        values = [values[at ^ own.y_first] for at in range(len(values))]
        return key + (own.box if len(values) == 4 else own.point).format(*values)

    def changed(turns: tuple[Turn, ...]) -> Iterator[Turn]:
        for turn, images in _with_latest_images(turns, sample):
            if rescale and turn.role == "assistant":
                turn = _rewritten(turn, partial(_rescaled, [frames[at] for at in images]))
            yield _rewritten(turn, partial(_PLACEHOLDER.sub, filled))

    turns, rejected = tuple(changed(sample.turns)), tuple(changed(sample.rejected))
    return replace(sample, turns=turns, rejected=rejected)


def trained_boxes(sample: Sample, frames: Sequence[Frame], rescale: bool) -> list[Box]:
    """Where in its images the model takes the sample's boxes to be."""
    found = [(_scaled(box, frames), box.image) for box in sample.boxes]
    for turn, images in _with_latest_images(sample.turns, sample):
        if turn.role == "assistant" and images:
            text = "".join(_texts(turn))
            text = _rescaled([frames[at] for at in images], text) if rescale else text
            found += [(_numbers(each), images[-1]) for each in _json_lists(text)]
    return [Box(frames[at].shares(each), at, True) for each, at in found if len(each) in (2, 4)]


def doubts(sample: Sample, frames: Sequence[Frame], style: BoxStyle) -> list[Notice]:
    """What a record's JSON boxes show of their units, which are the model's or the image's own."""
    as_typed, as_pixels, are_small, example = True, True, False, ""
    sides = (_with_latest_images(turns, sample) for turns in (sample.turns, sample.rejected))
    for turn, images in chain(*sides):
        if not (turn.role == "assistant" and images):
            continue
        own = [frames[at] for at in images]
        for written in _json_lists("".join(_texts(turn))):
            values = _numbers(written)
            if len(values) not in (2, 4):
                continue
            shown = f"{written} in {own[-1].own.width} x {own[-1].own.height} pixels"
            is_inside = any(_lies_in(values, frame.seen) for frame in own)
            if _are_shares(values) or _is_reversed(values) or not is_inside:
                as_typed, example = False, shown
            as_pixels &= any(_lies_in(values, frame.own) for frame in own)
            if any(frame.differs(shrinks=style.extent is None) for frame in own):
                are_small, example = True, example or shown
    if not as_typed:
        return [Question("", _NOT_THE_MODELS, example, answers=_ANSWERS[::-1])]
    if as_pixels and not are_small:
        return []
    # A few boxes that count to 1000 may all lie within their images by chance.
    fits, by_chance = (0, 1) if as_pixels else (0,), _BY_CHANCE if style.extent else 0
    return [Clue("", _EITHER, example, answers=_ANSWERS, fits=fits, unset=0, by_chance=by_chance)]


def _json_lists(text: str) -> list[str]:
    return [each for _, held in _IN_JSON.findall(text) for each in _LIST.findall(held)]


def _lies_in(values: Sequence[float], size: Sequence[int]) -> bool:
    """Annotations often overshoot an edge a little. Much more means other units."""
    return all(-0.05 <= value / size[at % 2] <= 1.05 for at, value in enumerate(values))


def _are_shares(values: Sequence[float]) -> bool:
    return _lies_in(values, (1, 1)) and any(value % 1 for value in values)


def _is_reversed(values: Sequence[float]) -> bool:
    return len(values) == 4 and (values[2] < values[0] or values[3] < values[1])


def _scaled(box: Box, frames: Sequence[Frame]) -> list[float]:
    frame = frames[box.image]
    if not _lies_in(box.values, (1, 1) if box.in_shares else frame.own):
        raise _outside(box.values, frame)
    scaled = frame.scaled(box.values, in_shares=box.in_shares)
    return [min(max(value, 0), frame.seen[at % 2]) for at, value in enumerate(scaled)]


def _rescaled(frames: Sequence[Frame], text: str) -> str:
    def one(match: re.Match[str]) -> str:
        values = _numbers(match[0])
        if len(values) not in (2, 4) or not frames:
            raise _not_rescaled(f"{match[0]} is not a box or a point in an image before it")
        if _is_reversed(values):
            raise _not_rescaled(f"{match[0]} ends before it starts, and so is not two corners")
        box = Box(tuple(values), in_shares=_are_shares(values) or values == [0, 0, 1, 1])
        first, *others = (_scaled(box, [frame]) for frame in frames)
        if any(other != first for other in others):
            raise _not_rescaled("a box may be in any of several images, which differ in size")
        scaled = iter(first)
        return re.sub(_NUMBER, lambda _: str(next(scaled)), match[0])

    return _IN_JSON.sub(lambda match: match[1] + _LIST.sub(one, match[2]), text)


def _numbers(text: str) -> list[float]:
    return list(map(float, re.findall(_NUMBER, text)))


def _with_latest_images(turns: Sequence[Turn], sample: Sample) -> Iterator[tuple[Turn, list[int]]]:
    """Each turn, with the numbers of the images in the latest turn that has any."""
    numbers_of = media_numbering([part for part in sample.media if part.kind in SEEN])
    latest: list[int] = []
    for turn in turns:
        latest = numbers_of(part for part in turn.media if part.kind in SEEN) or latest
        yield turn, latest


def _texts(turn: Turn) -> tuple[str, ...]:
    return turn.reasoning, turn.text, *(call.arguments for call in turn.tool_calls)


def _rewritten(turn: Turn, change: Callable[[str], str]) -> Turn:
    parts = tuple(change(part) if isinstance(part, str) else part for part in turn.parts)
    calls = tuple(call._replace(arguments=change(call.arguments)) for call in turn.tool_calls)
    return replace(turn, parts=parts, reasoning=change(turn.reasoning), tool_calls=calls)


def _outside(values: Sequence[float], frame: Frame) -> BadRecordError:
    return BadRecordError(
        "box outside its image",
        f"{list(values)} does not lie in {frame.own.width} x {frame.own.height} pixels; give "
        "pixels of the upright image, or in 'objects' shares of it with bbox_type 'norm1'",
    )


def _not_rescaled(reason: str) -> BadRecordError:
    return BadRecordError("box cannot be rescaled", f"{reason}; give the boxes in 'objects'")
