"""Measure: a few integers for each sample, cached on disk."""

from vlmpack.index.build import Indexer
from vlmpack.index.index import Index
from vlmpack.index.measure import Measurer
from vlmpack.index.shortening import Shortening

__all__ = ["Index", "Indexer", "Measurer", "Shortening"]
