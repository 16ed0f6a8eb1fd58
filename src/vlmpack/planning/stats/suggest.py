"""Budgets worth trying."""

from dataclasses import dataclass, replace

from vlmpack.planning.epoch.planner import Planner
from vlmpack.planning.left_out import LeftOut
from vlmpack.planning.packing.kinds import BUDGETS, IMAGE_TOKENS, IMAGES, UNLIMITED, Kinds, classify
from vlmpack.planning.packing.optimal import integer_search, packs_within
from vlmpack.planning.settings import LARGEST

_EXTRA_ROWS_DIVISOR = 200  # A suggested budget may cost 0.5% more rows.


@dataclass(frozen=True, kw_only=True)
class Suggestion:
    """A value for a setting, and what it would gain."""

    setting: str
    value: int
    why: str


def suggest_budgets(planner: Planner, left_out: LeftOut | None = None) -> tuple[Suggestion, ...]:
    """The smallest image budget that costs almost no rows, and limits that keep every sample.

    Give `left_out` where samples were filtered before the planner saw them.
    """
    sizes, settings = planner.sizes, planner.settings
    found = []
    budget = IMAGE_TOKENS if settings.max_image_tokens or sizes.images is None else IMAGES
    usable = sizes.take(planner.left_out.kept()) if len(planner.left_out) else sizes
    if usable.has_image().any():
        lifted = replace(settings, **{BUDGETS[budget]: LARGEST})  # type: ignore[arg-type]
        kinds, _ = classify(usable, lifted, planner.left_out.dummy_tokens)
        found.append(_smallest_budget(kinds, budget))
    for setting, value, over in (left_out or planner.left_out).to_keep_all():
        why = f"has room for the {over:,} left out for being over it"
        found.append(Suggestion(setting=setting, value=value, why=why))
    return tuple(found)


def _smallest_budget(kinds: Kinds, budget: int) -> Suggestion:
    def under(value: int) -> Kinds:
        limits = kinds.limits.copy()
        limits[budget] = value
        return replace(kinds, limits=limits)

    free = integer_search(under(UNLIMITED), 0)
    allowed = free.rows + free.rows // _EXTRA_ROWS_DIVISOR
    # `enough` is known to work, and no value under `least` can or was found to.
    enough = int(free.loads(kinds)[:, budget].max())
    least = max(int(kinds.size[:, budget].max()), -(-int(kinds.totals()[budget]) // allowed), 1)
    stride = max(least // 100, 1)
    while enough - least > least // 100:
        value = min(least + stride - 1, (least + enough) // 2)
        if packs_within(under(value), allowed):
            enough = value
        else:
            least, stride = value + 1, 2 * stride
    return Suggestion(
        setting=BUDGETS[budget],
        value=max(enough, 1),
        why=f"the smallest that costs at most {1 / _EXTRA_ROWS_DIVISOR:.1%} more rows than no "
        f"limit ({free.rows:,} rows), with the strategy optimal",
    )
