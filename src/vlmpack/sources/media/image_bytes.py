"""Getting an image's bytes from a record, a disk or the network, within the limits."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import xxhash

from vlmpack.errors import BadRecordError, VlmpackError
from vlmpack.sample import ImageRef
from vlmpack.sources.media.access import ImageUnavailableError, StoredRef
from vlmpack.sources.media.image_refs import check_url
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.storage.files import is_url, local_version
from vlmpack.sources.storage.network import AccessDeniedError, StorageError, download, is_web
from vlmpack.threads import pause

# These are faults of the machine, not of the image, so they stop the run and skip no record.
_MACHINE_FAULTS = (
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO),
    *(errno.ESTALE, errno.ENOTCONN, errno.ENODEV, errno.EHOSTDOWN, errno.ETIMEDOUT),  # a lost mount
)


@dataclass(frozen=True, kw_only=True, slots=True)
class UnreadImage(ImageRef):
    """One whose bytes are still in its record."""

    read: Callable[[], bytes]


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
    except AccessDeniedError:
        return 0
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


def image_bytes(ref: ImageRef, options: ReadOptions, *, was_measured: bool = False) -> bytes:
    if ref.data is not None:
        return ref.data
    try:
        data = _read(ref, options)
    except ImageUnavailableError as error:
        check_access(ref, error, options, was_measured=was_measured)
        raise
    options.recent_images.add(ref)
    pause()  # a thread that was left behind in the read must not go on to decode
    return data


def check_access(
    ref: StoredRef, error: ImageUnavailableError, options: ReadOptions, *, was_measured: bool
) -> None:
    """Raise StorageError if the fault lies with the image's folder or store."""

    def is_readable(other: StoredRef) -> bool:
        try:
            return bool(_read(other, options))
        except BadRecordError as refusal:
            return not isinstance(refusal, ImageUnavailableError)  # a video may be too large

    options.recent_images.check(ref, error, is_readable, was_measured=was_measured)


def is_link(ref: StoredRef, options: ReadOptions) -> bool:
    """Whether to fetch it without storage_options, which may hold another host's secrets."""
    return is_web(ref.path or "") and not (ref.trusted and options.storage_options)


def _read(ref: StoredRef, options: ReadOptions) -> bytes:
    path = ref.path or ""
    with read_errors(ref):
        if not is_url(path):
            return _read_local(path, options)
        check_url(ref, options)
        check_size = partial(_check_size, path, options=options)
        if is_link(ref, options):
            return download(path, check_size)
        return options.storage.read_whole(path, check_size, options.max_record_bytes)


@contextmanager
def read_errors(ref: StoredRef) -> Iterator[None]:
    """Tell the faults of one file, which make a bad record, from those of the machine or store."""
    path, kind = ref.path or "", ref.kind
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        detail = f"{path} does not exist. {_remedy(ref)}"
        raise ImageUnavailableError(f"missing {kind}", detail) from None
    except AccessDeniedError as error:
        raise ImageUnavailableError(f"unreadable {kind}", str(error)) from None
    except StorageError as error:
        if is_web(path) and not ref.trusted:  # dead links are common
            raise ImageUnavailableError(f"unreachable {kind}", str(error)) from None
        raise
    except VlmpackError:
        raise
    except (OSError, UnicodeError) as error:
        detail = f"{path[:300]!r}: {getattr(error, 'strerror', None) or error}."
        if getattr(error, "errno", None) in _MACHINE_FAULTS:
            raise StorageError(f"{detail} Check this machine and the images' disk.") from error
        raise ImageUnavailableError(f"unreadable {kind}", detail) from None


def _remedy(missing: StoredRef) -> str:
    """Names often start from a nearby folder. Its file may be another, so the user decides."""
    path, name = missing.path or "", missing.name
    if path.startswith("/") and path.endswith(f"/{name}"):
        root = path.removesuffix(f"/{name}")
        for folder in (os.path.dirname(root), f"{root}/{missing.kind}s", "."):
            if os.path.isfile(f"{folder}/{name}"):
                return f"To read {name} from {os.path.abspath(folder)}, give that as image_root."
    return "Check the record, and image_root (by default the data file's folder)."


def open_local(path: str) -> tuple[int, int]:
    """A descriptor, and the file's size."""
    if "\0" in path:
        raise FileNotFoundError(path)
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # or a named pipe would block here
    if not stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
        os.close(descriptor)
        raise OSError("it is not a file")
    return descriptor, status.st_size


def _read_local(path: str, options: ReadOptions) -> bytes:
    descriptor, size = open_local(path)
    try:
        _check_size(path, size, options)
        data = os.read(descriptor, size)
        while len(data) < size and (more := os.read(descriptor, size)):
            data += more
        return data
    finally:
        os.close(descriptor)


def _check_size(path: str, size: int, options: ReadOptions) -> None:
    if size > options.max_record_bytes:
        raise BadRecordError(
            "image too large",
            f"{path} takes more than {options.max_record_bytes:,} bytes. If that is as it should "
            "be, raise max_record_bytes.",
        )
