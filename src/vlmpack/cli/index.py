from collections import Counter
from typing import Annotated

import typer

from vlmpack.cli.output import print_json
from vlmpack.cli.shared import (
    DataArgument,
    DataFlags,
    JsonFlag,
    OverlongFlags,
    load_data,
    only_for_overlong,
)
from vlmpack.errors import printable


def index(
    source: DataArgument,
    flags: DataFlags,
    limits: OverlongFlags,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Short for --ray-address.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure ahead of time, on any CPU machine, into the cache that VLMPACK_CACHE names.

    Example: vlmpack index "shards/*.parquet" --processor Qwen/Qwen2.5-VL-3B-Instruct
    """
    from vlmpack.cache import cache_folder, cache_url

    data = load_data(source, {"ray_address": ray, **flags}, only_for_overlong(limits, flags))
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
