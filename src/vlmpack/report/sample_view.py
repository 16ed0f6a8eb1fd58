"""One sample as a picture of its conversation, and as tokens with the trained ones marked."""

import textwrap
import warnings
from itertools import groupby, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vlmpack.data.dataset import Dataset
from vlmpack.data.reading import read_item
from vlmpack.models.encoding.image_layout import AudioLayout, Picture, VideoLayout
from vlmpack.sample import Sample
from vlmpack.sources.media.audio import waveform

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_BOX_COLOUR = "#ff00aa"
_COLUMNS, _MAX_IMAGES, _MAX_LINES, _LINE_CHARACTERS = 4, 12, 120, 105
_LINE_INCHES, _IMAGE_INCHES, _WIDTH_INCHES = 0.19, 3.2, 9.5
_ROLE_COLOURS = {"assistant": "#0b6b3a", "user": "#1f2933", "document": "#0b6b3a"}


class TokenSpan(NamedTuple):
    """Consecutive tokens that are all trained on, or all not. `note` says what is special."""

    text: str
    trained: bool
    tokens: int
    weight: float = 0.0
    note: str = ""
    is_rejected: bool = False


def spans(data: Dataset, sample_id: int) -> list[TokenSpan]:
    """Exactly what the model is given, with each run of image tokens written once and counted."""
    part, line = data.index.find(sample_id)
    encoded = part.lines.encoded(line)
    starts = encoded.repeats.cumsum() - encoded.repeats
    forks = dict(encoded.forks)
    segments = np.searchsorted(list(forks), starts, "right").tolist()
    parents = [-1, *forks.values()]
    by_run = encoded.scored, encoded.weights, encoded.scored & ~encoded.labelled
    kinds = zip(segments, *(each.tolist() for each in by_run), strict=True)
    tokens = zip(encoded.ids.tolist(), encoded.repeats.tolist(), kinds, strict=True)
    found, latest = [], -1
    for (segment, is_scored, weight, is_rejected), run in groupby(
        tokens, key=lambda token: token[2]
    ):
        notes = []
        if forks and segment != latest:
            parent, latest = parents[segment], segment
            notes += [f"part {segment + 1}" + f", after part {parent + 1}" * (parent >= 0)]
        if is_rejected or weight not in (0, 1):
            notes += ["rejected" if is_rejected else f"weight {weight:g}"]
        text, count = "", 0
        for repeats, alike in groupby(run, key=lambda token: token[1]):
            ids = [token[0] for token in alike]
            count += repeats * len(ids)
            if repeats == 1:
                text += data.family.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            else:
                text += "".join(f"{data.family.tokenizer.decode([i])}*{repeats}" for i in ids)
        found.append(TokenSpan(text, is_scored, count, weight, ", ".join(notes), is_rejected))
    return found


def rejected_tokens(found: list[TokenSpan]) -> int:
    """These are marked as trained on, but have no labels."""
    return sum(span.tokens for span in found if span.is_rejected)


def draw_sample(data: Dataset, sample_id: int, path: Path) -> None:
    """Save the sample's media, as the loader decodes them, above its prompts and answers."""
    from matplotlib.figure import Figure

    item, sample = read_item(data.index, sample_id), data.conversation(sample_id)
    part, line = data.index.find(sample_id)
    sizes = part.lines.media_sizes(line)
    boxes = part.measurer.family.encoder.trained_boxes(sample, sizes)
    media = dict(zip(item.encoded.used(range(len(sizes))), item.media, strict=True))
    images = [each for number, own in media.items() for each in _stills(number, own)]
    seen = [number for number, size in enumerate(sizes) if "width" in size._fields]  # by boxes
    lines = _wrapped_turns(part.measurer.family.encoder.with_boxes(sample, sizes))
    title = f"Sample {sample_id}: {data.place(sample_id)}"
    if len(images) > _MAX_IMAGES:
        title += f" (the first {_MAX_IMAGES} of {len(images)} images)"
    images = images[:_MAX_IMAGES]
    columns, rows = min(max(len(images), 1), _COLUMNS), -(-len(images) // _COLUMNS)
    heights = [_IMAGE_INCHES] * rows + [_LINE_INCHES * len(lines)]
    figure = Figure(figsize=(_WIDTH_INCHES, sum(heights) + 0.7), layout="constrained")
    figure.suptitle(title, fontsize=10, parse_math=False)
    grid = figure.add_gridspec(rows + 1, columns, height_ratios=heights)
    for at, (number, pixels, label) in enumerate(images):
        axes = figure.add_subplot(grid[divmod(at, columns)], xticks=[], yticks=[])
        axes.imshow(pixels, extent=(0, pixels.shape[1], pixels.shape[0], 0))
        axes.autoscale(False)
        for box in boxes:
            if seen[box.image] == number:
                _draw_box(axes, np.reshape(box.values, (-1, 2)) * pixels.shape[1::-1])
        axes.set_xlabel(label, fontsize=9)
    axes = figure.add_subplot(grid[rows, :], ylim=(len(lines), 0))
    axes.axis("off")
    for number, (role, text) in enumerate(lines):
        colour = _ROLE_COLOURS.get(role, "#6b7280")
        axes.text(
            0, number, text, color=colour, family="monospace", size=9.5, va="top", parse_math=False
        )
    _save(figure, path)


def _stills(number: int, media: Picture) -> list[tuple[int, np.ndarray, str]]:
    """An image, a clip's waveform, or a few of the frames that the model gets of a video."""
    if isinstance(media.layout, AudioLayout):
        label = f"audio {number + 1}: {media.stored_size.in_words}"
        return [(number, waveform(media.pixels), label)]
    size = "{1} x {0}".format(*media.pixels.shape[-3:])
    if not isinstance(media.layout, VideoLayout):
        return [(number, media.pixels, f"image {number + 1}: {size}")]
    frames = media.layout.frames
    shown = np.unique(np.linspace(0, len(frames) - 1, _COLUMNS).round().astype(int)).tolist()
    caption = f"video {{}}, frame {{}} of {{}}\nat {{:.1f}} s: {size}".format
    return [
        (
            number,
            media.pixels[at],
            caption(number + 1, at + 1, len(frames), frames[at] / media.stored_size.rate),
        )
        for at in shown
    ]


def _draw_box(axes: "Axes", corners: np.ndarray) -> None:
    (left, top), (right, bottom) = corners[0], corners[-1]
    outline = [left, right, right, left, left], [top, top, bottom, bottom, top]
    axes.plot(*outline, color=_BOX_COLOUR, marker="o" if len(corners) == 1 else "")


def _save(figure: "Figure", path: Path) -> None:
    with warnings.catch_warnings():
        # The font may lack some characters, but `vlmpack show` also prints the text.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(path, dpi=110)


def _wrapped_turns(sample: Sample) -> list[tuple[str, str]]:
    lines, media = [], sample.media
    pairs = zip_longest(sample.turns, sample.rejected)
    rejected = [other for own, other in pairs if other and other != own]
    for at, turn in enumerate((*sample.turns, *rejected)):
        text = f"{'rejected ' * (at >= len(sample.turns))}{turn.role}: "
        text += f"(reasoning: {turn.reasoning}) " * bool(turn.reasoning)
        for part in turn.parts:
            text += part if isinstance(part, str) else f"[{part.kind} {media.index(part) + 1}] "
        text += "".join(f"\ncalls {call.name}({call.arguments})" for call in turn.tool_calls)
        for paragraph in text.splitlines():
            wrapped = textwrap.wrap(paragraph, _LINE_CHARACTERS) or [""]
            lines += [(turn.role, line) for line in wrapped]
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES:] = [("", f"... and {len(lines) - _MAX_LINES} more lines")]
    return lines
