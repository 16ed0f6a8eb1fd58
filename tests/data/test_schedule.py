"""What the budgets leave out, and what is advised for it."""

import numpy as np
import pytest

from vlmpack.data.schedule import apply_budgets
from vlmpack.planning import PlanSettings, Sizes
from vlmpack.planning.settings import Dummies


@pytest.mark.parametrize("dummies", [Dummies(10), Dummies(10, ("image", "video"), 15)])
@pytest.mark.parametrize("tokens", [[20, 70, 98], [20, 98, 70]])
def test_the_advice_holds_where_it_lets_the_first_media_in(dummies, tokens):
    sizes = Sizes(tokens=np.array(tokens), images=np.array([0, 0, 1]))

    def left_out(max_tokens):
        return apply_budgets(sizes, PlanSettings(max_tokens=max_tokens, own_rows=False), dummies)[1]

    assert left_out(20).positions.tolist() == [1, 2]
    ((_, enough, _),) = left_out(20).to_keep_all()
    assert len(left_out(enough)) == 0 < len(left_out(enough - 1))
    for at in (1, 2):
        assert at in left_out(int(left_out(20).reason(at).split()[-1])).kept()
