"""Say which extra to install for a package that is missing."""

from importlib.util import find_spec

from vlmpack.errors import SettingsError


class MissingExtraError(SettingsError, ModuleNotFoundError):
    """Also an import error, for programs that try `from vlmpack import Trainer`."""


def require(package: str, *, extra: str, needed_by: str) -> None:
    if find_spec(package) is None:
        error = MissingExtraError(
            f"{needed_by} needs {package}, which is not installed. "
            f'In vlmpack\'s folder, run: pip install ".[{extra}]"'
        )
        error.name = package
        raise error
