"""Getting an image's bytes from a record, a disk or the network, within the limits."""

import errno
import os
import stat

import xxhash

from vlmpack.errors import BadRecordError
from vlmpack.sample import ImageRef
from vlmpack.sources.media.image_refs import check_url
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.storage.files import is_url, local_version
from vlmpack.sources.storage.network import StorageError, download, is_web

# These are faults of the machine, not of the image, so they stop the run and skip no record.
_MACHINE_FAULTS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO, errno.ESTALE)


def file_stamp(path: str, options: ReadOptions | None = None) -> int:
    """A 63-bit number that changes when the file is replaced, appears or vanishes.

    It is 0 for a missing file, for an HTTP URL, and for any other URL without `options`.
    """
    try:
        if not is_url(path):
            status = os.stat(path)
            version = f"{local_version(status)}:{status.st_ctime_ns}"
        elif options is None or is_web(path):
            return 0
        else:
            version = repr(options.storage.stat(path))
    except StorageError:
        raise
    except (OSError, ValueError):
        return 0
    return _stamp(version)


def listed_stamps(folder: str, options: ReadOptions) -> dict[str, int]:
    """`file_stamp` for all the files of a remote folder, with no request for each."""
    return {file.path: _stamp(repr(file)) for file in options.storage.files_in(folder)}


def _stamp(version: str) -> int:
    return xxhash.xxh3_64_intdigest(version.encode()) >> 1 | 1


def image_bytes(ref: ImageRef, options: ReadOptions, known_hash: int | None = None) -> bytes:
    """With `known_hash`, a remote file that still has that hash costs one request."""
    if ref.data is not None:
        return ref.data
    path = ref.path or ""
    try:
        if not is_url(path):
            return _read_local(path, options)
        check_url(ref, options)
        if is_web(path) and not (ref.trusted and options.storage_options):
            return _read_web(ref, path, options)
        if known_hash is not None:
            data = options.storage.read_unchecked(path, options.max_record_bytes)
            if xxhash.xxh3_64_intdigest(data) == known_hash:
                return data
        file = options.storage.stat(path)
        _check_size(path, file.size, options)
        return options.storage.read_range(file, 0, file.size)
    except (FileNotFoundError, NotADirectoryError):
        remedy = "Check the record, and image_root (by default the data file's folder)."
        raise BadRecordError("missing image", f"{path} does not exist. {remedy}") from None
    except (StorageError, BadRecordError):
        raise
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) in _MACHINE_FAULTS:
            raise
        reason = getattr(error, "strerror", None) or error
        raise BadRecordError("unreadable image", f"{path[:300]!r}: {reason}.") from None


def _read_local(path: str, options: ReadOptions) -> bytes:
    if "\0" in path:
        raise FileNotFoundError(path)
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # or a named pipe would block here
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise OSError("it is not a file")
        _check_size(path, status.st_size, options)
        data = os.read(descriptor, status.st_size)
        while len(data) < status.st_size and (more := os.read(descriptor, status.st_size)):
            data += more
        return data
    finally:
        os.close(descriptor)


def _read_web(ref: ImageRef, url: str, options: ReadOptions) -> bytes:
    """A plain GET. It sends no storage_options, which may hold secrets meant for another host."""
    try:
        return download(url, lambda size: _check_size(url, size, options))
    except StorageError as error:
        if ref.trusted:
            raise
        raise BadRecordError("unreachable image", str(error)) from None  # dead links are common


def _check_size(path: str, size: int, options: ReadOptions) -> None:
    if size > options.max_record_bytes:
        raise BadRecordError(
            "image too large",
            f"{path} takes more than {options.max_record_bytes:,} bytes. If that is as it should "
            "be, raise max_record_bytes.",
        )
