"""Say what to install for a package that is missing."""

import re
from importlib.util import find_spec

from vlmpack.errors import SettingsError


class MissingExtraError(SettingsError, ModuleNotFoundError):
    """Also an import error, for programs that try `from vlmpack import Trainer`."""


def install_hint(*, extra: str) -> str:
    """Names the extra's packages, as whoever installed from a URL or a wheel has no clone."""
    from importlib.metadata import PackageNotFoundError, requires

    try:
        lines = [line.partition(";") for line in requires("vlmpack") or ()]
    except PackageNotFoundError:
        return f'In vlmpack\'s folder, run: pip install ".[{extra}]"'
    packages = (f'"{name}"' for name, _, when in lines if re.search(rf"extra == .{extra}\b", when))
    return f"To get the extra {extra}, run: pip install {' '.join(packages)}"


def require(package: str, *, extra: str, needed_by: str) -> None:
    if find_spec(package) is None:
        error = MissingExtraError(
            f"{needed_by} needs {package}, which is not installed. {install_hint(extra=extra)}"
        )
        error.name = package
        raise error
