from .internvl_meta import read_internvl_meta
from .media.image_bytes import file_stamp
from .media.images import decode_image, probe_image
from .opening import open_source
from .options import ReadOptions
from .records.fields import FILTERED
from .shard import Locator, Shard

__all__ = [
    "FILTERED",
    "Locator",
    "ReadOptions",
    "Shard",
    "decode_image",
    "file_stamp",
    "open_source",
    "probe_image",
    "read_internvl_meta",
]
