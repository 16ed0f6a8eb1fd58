"""A few short samples to verify a model on: generated, or chosen from the user's data."""

import io
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from vlmpack.data.dataset import Dataset
from vlmpack.data.schedule import dummies_of
from vlmpack.demo.data import demo_records
from vlmpack.planning.prefix_groups import find_groups
from vlmpack.planning.settings import LARGEST, PlanSettings

_SAMPLES_PER_ROW = 4
# A strip needs few tiles, and a tall one beside a wide one shows swapped rows and columns.
_STRIPS = ((240, 60), (56, 224))
_CLIPS = (21_000, 8_400)  # in samples


def generated_records(
    *, images: bool, audio: bool = False, rows: int, share_prefix: bool = False, turns: int = 2
) -> list[dict[str, Any]]:
    """Enough for `rows` short rows: two samples with an image or a clip, and the others text."""
    count = _SAMPLES_PER_ROW * max(rows, 1)
    records = demo_records(count + 20)
    with_images = [record for record in records if len(record["images"]) == 1] if images else []
    strips = [
        {"images": [_strip(record["images"][0], size)], "texts": record["texts"][:turns]}
        for record, size in zip(with_images, _STRIPS, strict=False)
    ]
    for length in _CLIPS * audio:
        noise = np.random.default_rng(length).uniform(-0.5, 0.5, length).astype(np.float32)
        clip = {"array": noise, "sampling_rate": 16_000}
        strips.append({"audio": clip, "texts": records[len(strips)]["texts"][:turns]})
    texts = [{"images": [], "texts": record["texts"][:turns]} for record in records[20:]]
    if share_prefix:  # another answer to the first sample's prompt
        first = (strips or texts)[0]
        texts.insert(0, first | {"texts": [first["texts"][0] | {"assistant": "I can't tell."}]})
    return [*strips, *texts][:count]


def _strip(image: dict[str, Any], size: tuple[int, int]) -> dict[str, Any]:
    file = io.BytesIO()
    Image.open(io.BytesIO(image["bytes"])).resize(size).save(file, "PNG")
    return {"bytes": file.getvalue(), "path": None}


def short_selection(data: Dataset, rows: int, *, share_prefix: bool = False) -> tuple[Dataset, int]:
    """The shortest samples, half with images if there are any, and a length for `rows` rows.

    With `share_prefix`, the first two are samples that begin alike, if any do.
    """
    rows = max(rows, 1)
    ids = data.ids.array
    ids = ids if data.index.overrun[ids].all() else ids[data.index.overrun[ids] == 0]
    ids = ids[np.argsort(data.index.tokens[ids], kind="stable")]
    count = _SAMPLES_PER_ROW * rows
    with_images = ids[data.index.images[ids] > 0][: count // 2]
    alike = _two_alike(data, ids) if share_prefix else ids[:0]
    chosen = np.array([*dict.fromkeys([*alike, *with_images, *ids[:count]])][:count], np.int64)
    tokens = data.index.tokens[chosen]
    # The slack lets any packer fit them, and leaves some padding to be tested too.
    length = max(int(tokens.sum()) // rows, int(tokens.max())) + int(np.median(tokens)) // 2
    length += int(tokens.min()) + dummies_of(data).room
    return replace(data.select(chosen), proportions=None), length


def _two_alike(data: Dataset, ids: Any) -> Any:
    settings = PlanSettings(max_tokens=LARGEST, share_prefix=2)
    groups, _ = find_groups(data.index.prefixes(), ids, data.sizes(ids), settings)
    pairs = np.flatnonzero(np.diff(groups.offsets) > 1)
    return ids[groups[int(pairs[0])]] if len(pairs) else ids[:0]
