"""One sample as a picture of its conversation, and as tokens with the trained ones marked."""

import textwrap
import warnings
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from vlmpack.data.dataset import Dataset
from vlmpack.data.reading import read_item

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS, _MAX_IMAGES, _MAX_LINES, _LINE_CHARACTERS = 4, 12, 120, 105
_LINE_INCHES, _IMAGE_INCHES, _WIDTH_INCHES = 0.19, 3.2, 9.5
_ROLE_COLOURS = {"assistant": "#0b6b3a", "user": "#1f2933"}


class TokenSpan(NamedTuple):
    """Consecutive tokens that are all trained on, or all not."""

    text: str
    trained: bool
    tokens: int


def spans(data: Dataset, sample_id: int) -> list[TokenSpan]:
    """Exactly what the model is given, with each run of image tokens written once and counted."""
    part, line = data.index.find(sample_id)
    encoded = part.lines.encoded(line)
    tokens = zip(
        encoded.ids.tolist(), encoded.repeats.tolist(), encoded.trained.tolist(), strict=True
    )
    found = []
    for trained, run in groupby(tokens, key=lambda token: token[2]):
        text, count = "", 0
        for repeats, alike in groupby(run, key=lambda token: token[1]):
            ids = [token[0] for token in alike]
            count += repeats * len(ids)
            if repeats == 1:
                text += data.family.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            else:
                text += "".join(f"{data.family.tokenizer.decode([i])}*{repeats}" for i in ids)
        found.append(TokenSpan(text, trained, count))
    return found


def draw_sample(data: Dataset, sample_id: int, path: Path) -> None:
    """Save the sample's images, as the loader decodes them, above its prompts and answers."""
    from matplotlib.figure import Figure

    images = read_item(data.index, sample_id).images
    lines = _wrapped_turns(data, sample_id)
    title = f"Sample {sample_id}: {data.place(sample_id)}"
    if len(images) > _MAX_IMAGES:
        title += f" (the first {_MAX_IMAGES} of {len(images)} images)"
    images = images[:_MAX_IMAGES]
    columns, rows = min(max(len(images), 1), _COLUMNS), -(-len(images) // _COLUMNS)
    heights = [_IMAGE_INCHES] * rows + [_LINE_INCHES * len(lines)]
    figure = Figure(figsize=(_WIDTH_INCHES, sum(heights) + 0.7), layout="constrained")
    figure.suptitle(title, fontsize=10, parse_math=False)
    grid = figure.add_gridspec(rows + 1, columns, height_ratios=heights)
    for number, pixels in enumerate(images):
        axes = figure.add_subplot(grid[divmod(number, columns)], xticks=[], yticks=[])
        axes.imshow(pixels)
        axes.set_xlabel(f"image {number + 1}: {pixels.shape[1]} x {pixels.shape[0]}", fontsize=9)
    axes = figure.add_subplot(grid[rows, :], ylim=(len(lines), 0))
    axes.axis("off")
    for number, (role, line) in enumerate(lines):
        colour = _ROLE_COLOURS.get(role, "#6b7280")
        axes.text(
            0, number, line, color=colour, family="monospace", size=9.5, va="top", parse_math=False
        )
    _save(figure, path)


def _save(figure: "Figure", path: Path) -> None:
    with warnings.catch_warnings():
        # The font may lack some characters, but `vlmpack show` also prints the text.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(path, dpi=110)


def _wrapped_turns(data: Dataset, sample_id: int) -> list[tuple[str, str]]:
    lines, images = [], 0
    for turn in data.conversation(sample_id).turns:
        text = f"{turn.role}: "
        for part in turn.parts:
            images += not isinstance(part, str)
            text += part if isinstance(part, str) else f"[image {images}] "
        for paragraph in text.splitlines():
            wrapped = textwrap.wrap(paragraph, _LINE_CHARACTERS) or [""]
            lines += [(turn.role, line) for line in wrapped]
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES:] = [("", f"... and {len(lines) - _MAX_LINES} more lines")]
    return lines
