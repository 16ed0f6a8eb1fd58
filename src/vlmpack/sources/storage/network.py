"""Time-outs and retries for every remote request, and downloads that carry no credentials."""

import errno
import io
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Mapping
from email.utils import mktime_tz, parsedate_tz
from functools import partial
from random import SystemRandom
from typing import IO, Any, NamedTuple, TypeVar
from urllib.parse import quote, urlsplit

from tenacity import RetryCallState, Retrying, retry_if_exception

from vlmpack.errors import Stopped, VlmpackError
from vlmpack.threads import pause

ATTEMPTS = 6
FIRST_WAIT_SECONDS = 0.25
MAX_WAIT_SECONDS = 360  # for one request, in all; the hub counts calls over five minutes
TIMEOUT_SECONDS = 60
THROTTLED = (429, 503)

_ALREADY_CLEAR = (VlmpackError, IsADirectoryError, Stopped)
_NOTABLE_WAIT_SECONDS = 10
# S3's codes for credentials that open nothing, whichever object was asked for.
_BAD_CREDENTIALS = (
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
)

T = TypeVar("T")


class StorageError(VlmpackError, OSError):
    """A store or disk is out of reach. It says nothing about the data, so no record is skipped."""


class AccessDeniedError(StorageError, PermissionError):
    """A store refused one file."""


class _Refusal(NamedTuple):
    """What a server said, taken from whichever client library raised the error."""

    status: int = 0
    headers: Mapping[str, str] = {}
    code: str = ""


def is_web(path: str) -> bool:
    return path[:8].lower().startswith(("http://", "https://"))


def is_s3(path: str) -> bool:
    return path[:6].lower().startswith(("s3://", "s3a://"))


def retry(url: str, request: Callable[[], T]) -> T:
    """Call `request` until it works, or fails in a way that another attempt would not change."""
    attempts = Retrying(
        retry=retry_if_exception(_is_transient),
        stop=_has_tried_enough,
        wait=partial(_wait, url),
        sleep=partial(_sleep, url),
        reraise=True,
    )
    try:
        pause()
        return attempts(request)
    except _ALREADY_CLEAR:
        raise
    except Exception as error:  # every client library has its own family of errors
        raise _explained(url, error, attempts.statistics["attempt_number"]) from error


def status_of(error: BaseException) -> int:
    """The HTTP status behind an error, or 0."""
    return _refusal(error).status


def _refusal(error: BaseException | None) -> _Refusal:
    while error is not None:  # file systems wrap their clients' errors
        reply: Any = getattr(error, "response", None)
        if isinstance(reply, dict) and "ResponseMetadata" in reply:  # botocore
            meta, code = reply["ResponseMetadata"], reply.get("Error", {}).get("Code", "")
            return _Refusal(meta.get("HTTPStatusCode", 0), meta.get("HTTPHeaders", {}), code)
        if hasattr(reply, "status_code"):  # the hub's client
            return _Refusal(reply.status_code, reply.headers, reply.headers.get("x-error-code", ""))
        if isinstance(status := getattr(error, "status", None), int):  # aiohttp
            return _Refusal(status, getattr(error, "headers", None) or {})
        error = error.__cause__
    return _Refusal()


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, _ALREADY_CLEAR) or not isinstance(error, Exception):
        return False
    status, _, code = _refusal(error)
    if status:
        return not 400 <= status < 500 or status in (408, 429) or code == "RequestTimeout"
    cause = _cause(error)
    is_final = isinstance(cause, FileNotFoundError | PermissionError | TypeError)
    return not (is_final or "Credentials" in type(cause).__name__)


def _asked_wait(error: BaseException | None) -> float:
    """The seconds that the server asks for in Retry-After, or the hub in RateLimit. Else 0."""
    headers = _refusal(error).headers
    value = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    if date := parsedate_tz(value):
        sent = parsedate_tz(headers.get("date", ""))  # its clock may differ from this machine's
        return max(mktime_tz(date) - (mktime_tz(sent) if sent else time.time()), 0)
    used_up = re.search(r"\br=0;\s*t=(\d+)", headers.get("ratelimit", ""))
    return float(used_up[1]) if used_up else 0


def _wait(url: str, state: RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    # Jitter spreads out ranks that were throttled together. Tenacity's own would draw from the
    # global generator, and so change a seeded run.
    seconds = FIRST_WAIT_SECONDS * 2.0 ** (state.attempt_number - 1)
    if _refusal(error).status in THROTTLED and not is_web(url):
        seconds *= 4  # an object store takes a while to adapt to a job's rate of requests
    return _asked_wait(error) + seconds * SystemRandom().uniform(0.5, 1.5)


def _has_tried_enough(state: RetryCallState) -> bool:
    too_long = state.idle_for + state.upcoming_sleep > MAX_WAIT_SECONDS
    return too_long or state.attempt_number >= ATTEMPTS


def _sleep(url: str, seconds: float) -> None:
    if seconds > _NOTABLE_WAIT_SECONDS:
        name = url.partition("?")[0]
        logging.getLogger("vlmpack").warning("Waiting %.0f s to ask for %r again.", seconds, name)
    pause(seconds)


def _explained(url: str, error: Exception, attempts: int) -> OSError:
    status, _, code = _refusal(error)
    cause = _cause(error)
    if code in _BAD_CREDENTIALS:
        return StorageError(f"{url}: the store refuses the credentials ({code}). Renew them.")
    if code == "RevisionNotFound":
        return FileNotFoundError(errno.ENOENT, "the repository has no such revision", url)
    if status in (404, 410) or (isinstance(cause, FileNotFoundError) and not status):
        return FileNotFoundError(errno.ENOENT, "it does not exist", url)
    if status in (401, 403) or isinstance(cause, PermissionError):
        return AccessDeniedError(f"{url}: access denied ({status or cause}). {_remedy(url, code)}")
    # A client's own text quotes the URL after redirects, which may hold a signature.
    detail = f"{status} {code or getattr(cause, 'message', '')}".strip() if status else cause
    advice = "Check the connection, the credentials and storage_options."
    if asked := _asked_wait(error):
        advice = (
            f"The server asks to wait {asked:.0f} s, and a request waits at most "
            f"{MAX_WAIT_SECONDS} s in all. Try again later."
        )
    return StorageError(
        f"{url}: gave up after {attempts} attempt(s): {type(cause).__name__}: {detail}. {advice}"
    )


def _cause(error: BaseException) -> BaseException:
    """fsspec reports any failed HTTP look-up as a file that was not found."""
    return error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error


def _remedy(url: str, code: str) -> str:
    log_in = "log in with `hf auth login`, set HF_TOKEN, or pass storage_options={'token': ...}."
    if code == "GatedRepo":
        return f"The repository is gated. Ask for access on its page on the hub, and {log_in}"
    if "hf://" in url:
        return f"Check the repository's name. For a private one, {log_in}"
    if is_web(url):
        return "If the address is signed, it may have expired. Else the server may want a login."
    return "Check that the credentials, from the environment or storage_options, allow this."


def _forget_event_loop() -> None:
    """Its thread does not exist in a forked process. fsspec 2025.3 would wait for it for ever."""
    if library := sys.modules.get("fsspec.asyn"):
        library.reset_lock()


os.register_at_fork(after_in_child=_forget_event_loop)


def web_timeout() -> Any:
    from aiohttp import ClientTimeout

    return ClientTimeout(sock_connect=TIMEOUT_SECONDS, sock_read=TIMEOUT_SECONDS)


def download(url: str, check_size: Callable[[int], None]) -> bytes:
    download_to(file := io.BytesIO(), url, check_size)
    return file.getvalue()


def download_to(file: IO[bytes], url: str, check_size: Callable[[int], None]) -> None:
    """One GET with no credentials. `check_size` gets the promised size, then the size so far."""
    from fsspec.asyn import get_loop, sync

    retry(url, lambda: sync(get_loop(), _get, file, url, check_size))


async def _get(file: IO[bytes], url: str, check_size: Callable[[int], None]) -> None:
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
        file.truncate(file.seek(0))  # an earlier attempt may have broken off
        async for chunk in reply.content.iter_any():
            file.write(chunk)
            check_size(file.tell())


async def _without_login(request: Any, send: Any) -> Any:
    """Runs for each redirect too. With `trust_env`, aiohttp has added the login from ~/.netrc."""
    for name in ("Authorization", "Cookie"):
        request.headers.pop(name, None)
    request.url = _as_written(str(request.url))
    return await send(request)


def _as_written(url: str) -> Any:
    """Escape only what cannot be sent. aiohttp would also unescape, which breaks signed URLs."""
    from yarl import URL

    parts = urlsplit(quote(url, safe="%/:?#[]@!$&'()*+,;=", errors="surrogateescape"))
    return URL(parts._replace(netloc=URL(url).host_port_subcomponent or "").geturl(), encoded=True)
