"""FFmpeg runs in a process of its own, so that a file that hangs or crashes it stops nothing else.

`process` is the parent's side. The other modules run in the worker, and import little else than
PyAV, to start quickly.
"""
