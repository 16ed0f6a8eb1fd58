from typing import Annotated

import typer

from vlmpack.cli.output import print_json
from vlmpack.cli.shared import JsonFlag
from vlmpack.errors import printable

_HOLDS = {
    "towers": "frozen towers' outputs",
    "index": "measured data",
    "shards": "copies of data files",
    "solutions": "solved packings",
    "videos": "scans of video and audio",
    "copies": "prints of images",
}


def cache(
    clear: Annotated[
        bool, typer.Option("--clear", help="Remove the towers' outputs. Running jobs go on.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show what the cache holds, or clear the outputs of frozen towers.

    All of it can be made again. To empty the rest, remove its folder while no job runs.

    Example: vlmpack cache --clear
    """
    import shutil

    from rich.filesize import decimal

    from vlmpack.cache import TOWERS, CacheError, cache_folder, files_in

    def totals(kind: str) -> dict[str, int]:
        sizes = [size for _, size in files_in(root / kind)]
        return {"files": len(sizes), "bytes": sum(sizes)}

    root, removed = cache_folder(""), {"files": 0, "bytes": 0}
    if clear:
        removed, refused = totals(TOWERS), list[str]()
        for shelf in (root / TOWERS).glob("*"):
            try:
                shutil.rmtree(shelf)
            except PermissionError as error:
                refused.append(str(error.filename))
            except OSError:  # a job is writing there, or another call is clearing it
                shutil.rmtree(shelf, ignore_errors=True)
        if refused:
            raise CacheError(f"cannot remove {refused[0]} in {root}: it is another user's.")
    kinds = {kind: totals(kind) for kind in _HOLDS}
    free = shutil.disk_usage(root).free
    if as_json:
        print_json({"folder": str(root), "free_bytes": free, "kinds": kinds, "removed": removed})
        return
    if clear:
        print(f"Removed {decimal(removed['bytes'])} in {removed['files']:,} files.")
    print(printable(f"The cache is in {root}, where {decimal(free)} is free."))
    for kind, own in kinds.items():
        print(f"  {_HOLDS[kind]:<24}{decimal(own['bytes']):>12} in {own['files']:,} files")
