"""`help()` tells how to call everything that is public."""

import inspect
import re

import pytest
from support.processes import ROOT

import vlmpack

PROMISED = (ROOT / "tests/package/interface.txt").read_text()
METHODS = re.findall(r"^(\w+\.[a-z]\w*)\(", PROMISED, re.MULTILINE)


@pytest.mark.parametrize("name", sorted({*vlmpack.__all__, *METHODS}))
def test_a_docstring_has_each_promised_argument_and_the_result(name):
    owner, _, member = name.partition(".")
    value = getattr(vlmpack, owner)
    value = getattr(value, member) if member else value
    text = inspect.getdoc(value)
    assert text.splitlines()[0].endswith("."), "The first line is the reference's summary."
    if owner.endswith("Trainer"):
        return  # Their arguments are those of their base class and of PackingMixin.
    promised = set(re.findall(rf"^{name}\((\w+)=", PROMISED, re.MULTILINE))
    if not promised:
        return
    signature = inspect.signature(value)
    described = set(re.findall(r"^    (\w+):", text, re.MULTILINE))
    assert promised & set(signature.parameters) <= described
    if inspect.isfunction(value) and signature.return_annotation not in (None, "None"):
        assert "Returns:" in text
