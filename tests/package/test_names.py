"""One name has one meaning, so that a search for a class finds one."""

import ast
from collections import Counter

from support.processes import ROOT


def test_no_two_classes_share_a_name():
    names = Counter(
        node.name.lstrip("_")
        for path in (ROOT / "src").rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef)
    )
    assert names["Loader"] == 1
    assert [name for name, count in names.items() if count > 1] == []
