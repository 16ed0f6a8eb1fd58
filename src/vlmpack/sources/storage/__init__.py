"""Bytes from disks and object stores, and local copies of them."""
