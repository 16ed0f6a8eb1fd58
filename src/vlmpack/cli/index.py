from collections import Counter
from typing import Annotated

import typer

from vlmpack.cli.flags import BudgetFlags, DataArgument, DataFlags, JsonFlag
from vlmpack.cli.output import print_json
from vlmpack.errors import SettingsError, printable


def index(
    source: DataArgument,
    flags: DataFlags,
    max_tokens: Annotated[int | None, typer.Option(help="The length for --overlong.")] = None,
    max_images: Annotated[int | None, typer.Option(help="The images for --overlong.")] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Measure the shards on a Ray cluster.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure ahead of time, on any CPU machine, into the cache that VLMPACK_CACHE names.

    Example: vlmpack index "shards/*.parquet" --processor Qwen/Qwen2.5-VL-3B-Instruct
    """
    from vlmpack.cache import cache_folder, cache_url

    if not flags.overlong and (max_tokens, max_images) != (None, None):
        raise SettingsError("The index holds for any budgets: give them only with --overlong.")
    budgets = BudgetFlags(max_tokens=max_tokens, max_images=max_images)
    data = flags.load(source, budgets, ray_address=ray)
    cache = cache_url() or str(cache_folder(""))
    if not as_json:
        print(printable(f"{data}\nThe index is in {cache}"))
        return
    totals = {
        name: int(getattr(data.index, name).sum(dtype="int64"))
        for name in ("tokens", "label_tokens", "images", "image_tokens")
    }
    skipped = Counter(entry.cause for entry in data.skipped)
    counts = {"samples": len(data), "skipped": len(data.skipped), "skipped_by_cause": skipped}
    print_json(counts | totals | {"fingerprint": data.fingerprint, "cache": cache})
