"""What one model family needs: token counts, labels, pixels and the packed layout."""

from vlmpack.models.encoding.encoded import Encoded, Item
from vlmpack.models.encoding.image_layout import ImageLayout, Picture
from vlmpack.models.families.fixed import FixedImageProcessor
from vlmpack.models.families.nanovlm import NanoVLMProcessor
from vlmpack.models.families.processor import ProcessorFamily, TiledFamily
from vlmpack.models.family import Family
from vlmpack.models.options import CollateOptions, EncodeOptions
from vlmpack.models.registry import family_for, register_family

__all__ = [
    "CollateOptions",
    "EncodeOptions",
    "Encoded",
    "Family",
    "FixedImageProcessor",
    "ImageLayout",
    "Item",
    "NanoVLMProcessor",
    "Picture",
    "ProcessorFamily",
    "TiledFamily",
    "family_for",
    "register_family",
]
