"""MkDocs hooks, by which the pages stay plain Markdown with links that work in a clone."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
LINKED = ("README.md", "CHANGELOG.md", "LICENSE", "docs/**/*.*", "examples/*.*")
PROMISED = (ROOT / "tests/package/interface.txt").read_text()


def on_files(files: Files, config: Any) -> Files:
    """Lay the site out as the repository is, with the README as its first page."""
    paths = [path.relative_to(ROOT) for pattern in LINKED for path in ROOT.glob(pattern)]
    own = [File(str(path), str(ROOT), config.site_dir, False) for path in paths]
    return Files([*(each for each in files if each.src_dir != config.docs_dir), *own])


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Replace each table of Python names with those names' docstrings."""
    if page.file.name != "python":
        return markdown
    rows = markdown.replace("| name | job |\n| --- | --- |\n", "")
    return re.sub(r"^\| `(\w+)` \|.*", lambda row: _entry(row[1]), rows, flags=re.MULTILINE)


def _entry(name: str) -> str:
    """Of a class, only the members that later releases must keep are shown."""
    members = re.findall(rf"^{name}\.([a-z]\w*)$", PROMISED, re.MULTILINE)
    return f"::: vlmpack.{name}\n    options:\n      members: {members or 'false'}\n"
