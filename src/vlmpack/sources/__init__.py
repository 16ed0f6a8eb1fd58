"""Files and record layouts to `Sample`."""

from vlmpack.sources.internvl_meta import InternVLEntry, read_internvl_meta
from vlmpack.sources.media.image_bytes import file_stamp
from vlmpack.sources.media.images import decode_image, probe_image
from vlmpack.sources.opening import open_source
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.fields import FILTERED
from vlmpack.sources.records.single import read_record
from vlmpack.sources.shard import Locator, Shard

__all__ = [
    "FILTERED",
    "InternVLEntry",
    "Locator",
    "ReadOptions",
    "Shard",
    "decode_image",
    "file_stamp",
    "open_source",
    "probe_image",
    "read_internvl_meta",
    "read_record",
]
