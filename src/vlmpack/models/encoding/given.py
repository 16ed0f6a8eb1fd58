"""Samples whose tokens come from elsewhere, such as TRL, and not from a chat template here."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from vlmpack.errors import BadRecordError
from vlmpack.models.encoding.encoded import BY_RUN, Encoded
from vlmpack.models.encoding.encoder import Encoder
from vlmpack.models.encoding.image_layout import ImageLayout, totals_of
from vlmpack.models.encoding.prefixes import as_one_sample
from vlmpack.sample import Tokens


def encode_given(
    encoder: Encoder, sequences: Sequence[Tokens], layouts: Sequence[ImageLayout], *, is_pair: bool
) -> Encoded:
    """One sequence, a pair's two sides, or several texts that must not see each other.

    Raises:
        BadRecordError: A sequence is empty, or its media tokens are not those of `layouts`.
    """
    encoded = [as_runs(encoder, each, layouts) for each in sequences]
    if len(encoded) == 1:
        return encoded[0]
    if is_pair:
        sides = encoded[0], replace(encoded[1], rejected=(0,))
        order = range(len(layouts))
        branches = [(side, encoder.media_spans(side, layouts), order) for side in sides]
        return as_one_sample(branches, whole_prompt=False)
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(each, name) for each in encoded]) for name in BY_RUN
    }
    starts = accumulate(each.tokens for each in encoded[:-1])
    return replace(
        encoded[0],
        **arrays,
        forks=tuple((start, -1) for start in starts),
        leaves=tuple((0, number) for number in range(len(encoded))),
    )


def as_runs(
    encoder: Encoder, tokens: Tokens, layouts: Sequence[ImageLayout], *, has_text: bool = True
) -> Encoded:
    """Unless the layouts `has_text` between their runs, only the runs are checked."""
    ids = np.asarray(tokens.ids, np.int32)
    if not len(ids):
        raise BadRecordError("no tokens", "it is empty. Remove it.")
    runs = [run for layout in layouts for run in layout.runs]
    places = np.flatnonzero(np.isin(ids, list(encoder.token_ids.values())))
    if len(places) != sum(runs):
        raise _not_these_images(len(places), runs)
    firsts = places[np.cumsum([0, *runs])[:-1]]
    repeats = np.ones(len(ids), np.int32)
    repeats[places] = 0
    repeats[firsts] = runs
    kept = np.flatnonzero(repeats)
    scored = np.array(tokens.scored, np.bool_)[kept]
    scored[0] &= repeats[0] > 1  # nothing predicts a first token, but the rest of a run counts
    encoded = Encoded(
        ids=ids[kept],
        repeats=repeats[kept],
        scored=scored,
        weights=scored.astype(np.float32),
        **totals_of(layouts),
    )
    is_same = np.array_equal(encoded.ids.repeat(encoded.repeats), ids)
    if not (is_same and (not has_text or encoder.matches(encoded, layouts))):
        raise _not_these_images(len(places), runs)
    return encoded


def _not_these_images(found: int, runs: Sequence[int]) -> BadRecordError:
    return BadRecordError(
        "image tokens out of place",
        f"it has {found:,} image tokens, and its images take {sum(runs):,} in {len(runs)} runs. "
        "Give each image one placeholder, and put the images in a column named images.",
    )
