"""Time-outs and retries for every remote request, and downloads that carry no credentials."""

import errno
from collections.abc import Callable
from random import SystemRandom
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt

from vlmpack.errors import VlmpackError

ATTEMPTS = 6
FIRST_WAIT_SECONDS = 0.25
TIMEOUT_SECONDS = 60

_ALREADY_CLEAR = (VlmpackError, IsADirectoryError, PermissionError)

T = TypeVar("T")


class StorageError(VlmpackError, OSError):
    """A remote store kept failing. It says nothing about the data, so no record is skipped."""


def is_web(path: str) -> bool:
    return path[:8].lower().startswith(("http://", "https://"))


def retry(url: str, request: Callable[[], T]) -> T:
    """Call `request` until it works, or fails in a way that another attempt would not change."""
    attempts = Retrying(
        retry=retry_if_exception(lambda error: _is_transient(url, error)),
        stop=stop_after_attempt(ATTEMPTS),
        wait=_back_off,
        reraise=True,
    )
    try:
        return attempts(request)
    except _ALREADY_CLEAR:
        raise
    except Exception as error:  # every client library has its own family of errors
        cause, status = _cause_and_status(url, error)
        if isinstance(cause, FileNotFoundError) or status in (404, 410):
            raise FileNotFoundError(errno.ENOENT, "it does not exist", url) from error
        if status in (401, 403):
            raise PermissionError(errno.EACCES, f"access denied ({status})", url) from error
        # aiohttp's own text quotes the URL after redirects, which may hold a signature.
        detail = f"{status} {getattr(cause, 'message', '')}" if status and is_web(url) else cause
        raise StorageError(
            f"{url}: gave up after {attempts.statistics['attempt_number']} attempt(s): "
            f"{type(cause).__name__}: {detail}. "
            "Check the connection, the credentials and storage_options."
        ) from error


def _is_transient(url: str, error: BaseException) -> bool:
    if isinstance(error, _ALREADY_CLEAR) or not isinstance(error, Exception):
        return False
    cause, status = _cause_and_status(url, error)
    if isinstance(cause, FileNotFoundError | TypeError) or "Credentials" in type(cause).__name__:
        return False
    return not 400 <= status < 500 or status in (408, 429)


def _back_off(state: RetryCallState) -> float:
    # Jitter spreads out ranks that were throttled together. Tenacity's own would draw from the
    # global generator, and so change a seeded run.
    return FIRST_WAIT_SECONDS * 2.0 ** (state.attempt_number - 1) * SystemRandom().uniform(0.5, 1.5)


def _cause_and_status(url: str, error: BaseException) -> tuple[BaseException, int]:
    """The underlying error, and its HTTP status or 0."""
    # fsspec wraps any failed HTTP look-up in a FileNotFoundError.
    cause = error.__cause__ if is_web(url) and error.__cause__ else error
    status = getattr(cause, "status", None)
    return cause, status if isinstance(status, int) else 0


def s3_config() -> dict[str, Any]:
    waits = {"connect_timeout": TIMEOUT_SECONDS, "read_timeout": TIMEOUT_SECONDS}
    return waits | {"retries": {"total_max_attempts": 1}}  # s3fs retries, and so does `retry`


def web_timeout() -> Any:
    from aiohttp import ClientTimeout

    return ClientTimeout(sock_connect=TIMEOUT_SECONDS, sock_read=TIMEOUT_SECONDS)


def download(url: str, check_size: Callable[[int], None]) -> bytes:
    """One GET with no credentials. `check_size` gets the promised size, then the size so far."""
    from fsspec.asyn import get_loop, sync

    data: bytes = retry(url, lambda: sync(get_loop(), _get, url, check_size))
    return data


async def _get(url: str, check_size: Callable[[int], None]) -> bytes:
    from aiohttp import ClientSession

    # Not the file system's session, which holds the user's headers and other hosts' cookies.
    async with (
        ClientSession(
            timeout=web_timeout(),
            trust_env=True,  # for proxies
            middlewares=[_without_login],
            requote_redirect_url=False,
            headers={"Accept-Encoding": "identity"},
            auto_decompress=False,
            max_field_size=1 << 16,
            raise_for_status=True,
        ) as session,
        session.get(_as_written(url)) as reply,
    ):
        check_size(reply.content_length or 0)
        data = bytearray()
        async for chunk in reply.content.iter_any():
            data += chunk
            check_size(len(data))
        return bytes(data)


async def _without_login(request: Any, send: Any) -> Any:
    """Runs for each redirect too. With `trust_env`, aiohttp has added the login from ~/.netrc."""
    request.headers.pop("Authorization", None)
    request.url = _as_written(str(request.url))
    return await send(request)


def _as_written(url: str) -> Any:
    """Escape only what cannot be sent. aiohttp would also unescape, which breaks signed URLs."""
    from yarl import URL

    parts = urlsplit(quote(url, safe="%/:?#[]@!$&'()*+,;=", errors="surrogateescape"))
    return URL(parts._replace(netloc=URL(url).host_port_subcomponent or "").geturl(), encoded=True)
