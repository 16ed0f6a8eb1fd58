"""Reads images from a server that stops answering. Arguments: the data, and what to run."""

import signal
import sys
from urllib.request import urlopen

from support.data import processor

import vlmpack

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
path, server, kind = sys.argv[1:]
if kind == "load":
    urlopen(f"{server}/stall")
    vlmpack.load(path, processor(), allow_urls=True)
else:
    if kind == "loader":
        batches = vlmpack.Loader(
            vlmpack.load(path, processor(), allow_urls=True), 512, strategy="greedy"
        )
    else:
        batches = vlmpack.stream(path, processor(), max_tokens=512, allow_urls=True)
    urlopen(f"{server}/stall")
    list(batches)
