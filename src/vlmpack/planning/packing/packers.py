"""From sizes to rows, by any strategy."""

from numpy.typing import ArrayLike

from vlmpack.planning.jit import Ints
from vlmpack.planning.left_out import LeftOut
from vlmpack.planning.packing import heuristics
from vlmpack.planning.packing.by_length import by_length
from vlmpack.planning.packing.kinds import KindPacking, Kinds, classify
from vlmpack.planning.packing.optimal import optimal
from vlmpack.planning.rows import Rows
from vlmpack.planning.settings import BY_LENGTH, UNPACKED, PlanSettings
from vlmpack.planning.shuffle import group_by, permutation
from vlmpack.planning.sizes import Sizes, whole_numbers


def pack(
    tokens: ArrayLike,
    images: ArrayLike | None = None,
    *,
    max_tokens: int,
    max_images: int | None = None,
    strategy: str = "ffd",
    image_tokens: ArrayLike | None = None,
    max_image_tokens: int | None = None,
    seed: int = 0,
) -> Rows:
    """Pack samples into rows, from their sizes alone.

        vlmpack.pack([60, 50, 40, 30], max_tokens=100)  # [[0, 2], [1, 3]]

    Args:
        tokens: Each sample's length.
        images: Each sample's images, or tiles.
        max_tokens: The tokens in a row.
        max_images: The images in a row.
        strategy: "pad", "pad-max", "greedy", "ffd", "balanced" or "optimal".
        image_tokens: Each sample's image tokens.
        max_image_tokens: The image tokens in a row.
        seed: Orders the rows of "balanced".

    Returns:
        The rows, each a list of its samples' positions.

    Raises:
        VlmpackError: A sample is over a budget, or an argument cannot work.
    """
    sizes = Sizes(
        tokens=whole_numbers("tokens", tokens),
        images=None if images is None else whole_numbers("images", images),
        image_tokens=None if image_tokens is None else whole_numbers("image_tokens", image_tokens),
    )
    settings = PlanSettings(
        max_tokens=max_tokens,
        max_images=max_images,
        max_image_tokens=max_image_tokens,
        strategy=strategy,
        seed=seed,
        own_rows=False,
    )
    LeftOut(sizes, settings).refuse_any()
    if len(sizes) == 0:
        return Rows.of([])
    kinds, kind_of = classify(sizes, settings, 0)
    packing = (
        optimal(kinds, None)[0] if strategy == "optimal" else one_pass(kinds, kind_of, settings)
    )
    rows = packing.fill(*group_by(kind_of, len(kinds)))
    return rows.take(permutation(len(rows), seed)) if strategy == "balanced" else rows


def one_pass(kinds: Kinds, sequence: Ints, settings: PlanSettings) -> KindPacking:
    """Pack by any strategy but `optimal`. `sequence` holds each sample's kind, in order."""
    strategy = settings.strategy
    if strategy in UNPACKED:
        return KindPacking.once(Rows.one_each(sequence))
    if strategy == BY_LENGTH:
        return by_length(kinds, settings.reserved_tokens or 0)
    if strategy == "greedy":
        return heuristics.greedy(kinds, sequence)
    if strategy == "balanced":
        return heuristics.balanced(kinds)
    return heuristics.first_fit_decreasing(kinds)
