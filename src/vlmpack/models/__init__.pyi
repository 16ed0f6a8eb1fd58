from .encoding.encoded import Encoded, Item
from .encoding.image_layout import ImageLayout, Picture
from .families.fixed import FixedImageProcessor
from .families.nanovlm import NanoVLMProcessor
from .families.processor import ProcessorFamily, TiledFamily
from .family import Family
from .options import CollateOptions, EncodeOptions
from .registry import family_for, register_family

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
