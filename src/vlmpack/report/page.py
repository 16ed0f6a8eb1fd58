"""A report as one HTML page that runs no script and fetches nothing."""

import base64
import hashlib
from importlib.resources import files
from pathlib import PurePath

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from vlmpack.audit.findings import counted
from vlmpack.report import row_parts
from vlmpack.report.contents import Report
from vlmpack.report.snippet import without_secrets
from vlmpack.sizing.forecast import gain_text

_CLASSES = {
    row_parts.IMAGE: "image",
    row_parts.TEXT: "text",
    row_parts.MIXED: "mixed",
    row_parts.PADDING: "padding",
}
# A browser would hide control characters, and obey those that reverse the text.
_INVISIBLE = (*range(9), *range(11, 32), 127, *range(0x202A, 0x202F), *range(0x2066, 0x206A))
_ESCAPES = {code: chr(code).encode("unicode_escape").decode() for code in _INVISIBLE}


def render(report: Report) -> bytes:
    """The page, in UTF-8."""
    environment = Environment(
        loader=PackageLoader("vlmpack.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": "{:,}".format,
        "percent": _percent,
        "counted": counted,
        "gain": gain_text,
        "visible": _visible,
        "brief": _brief,
    }
    style = files("vlmpack.report").joinpath("templates/page.css").read_text("utf-8")
    source = without_secrets(report.origin.source)
    page = environment.get_template("page.html").render(
        **vars(report),
        name=PurePath(source).name or source,
        outcomes=report.comparison.outcomes,
        is_packed=report.settings.is_packed,
        classes=_CLASSES,
        style=Markup(style),
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
    )
    return page.encode(errors="backslashreplace")


def _percent(share: float) -> str:
    """A percentage that is never rounded to 0% or 100%."""
    share = round(share, 12)  # shares that make a whole may add up to a hair less
    if 0 < share < 0.0001:
        return "<0.01%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{share:.{0 if share in (0, 1) else 2 if share < 0.01 else 1}%}"


def _visible(text: str) -> str:
    return text.translate(_ESCAPES)


def _brief(text: str, most: int = 400) -> str:
    """A name, place or reason, with the middle of a long one cut out."""
    text = without_secrets(text)
    return _visible(text if len(text) <= most else f"{text[: most // 2]}…{text[-most // 2 :]}")
