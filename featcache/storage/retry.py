"""Which faults of a remote store pass by themselves, and how long to wait for that."""

from __future__ import annotations

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from featcache.storage.local import OUT_OF_FILES

T = TypeVar("T")
log = logging.getLogger(__name__)

ATTEMPTS = 13  # with the pauses below, about 40 seconds
ATTEMPTS_UNREACHED = 6  # about a second: a server that has never answered is more likely misspelt than restarting
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 10.0
PATIENCE = 120.0  # seconds from the first fault; it ends a row of timeouts

# Exceptions go by the names of their classes and bases, since each comes from an optional library.
_UNREACHABLE = {"ClientConnectorError", "ConnectionRefusedError", "EndpointConnectionError", "gaierror"}
_PASSING = _UNREACHABLE | {
    *("ConnectionError", "TimeoutError", "timeout", "IncompleteRead"),
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("HTTPClientError", "IncompleteReadError", "ResponseParserError"),  # botocore
    "ProxyError",  # gcsfs, for a 502
}
_LASTING = {"ClientSSLError", "SSLCertVerificationError", "GaveUp"}
_NO_CREDENTIALS = {"NoCredentialsError", "PartialCredentialsError", "DefaultCredentialsError", "ProfileNotFound"}
_PASSING_CODES = {"RequestTimeout", "SlowDown", "Throttling", "ThrottlingException", "InternalError", "IncompleteBody"}
_STALE_CODES = {"ExpiredToken", "InvalidToken", "TokenRefreshRequired", "InvalidAccessKeyId", "SignatureDoesNotMatch"}
_REFUSED_CODES = {"ExpiredToken", "InvalidToken", "AuthorizationHeaderMalformed"}


class GaveUp(Exception):
    """A fault that should have passed did not."""


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _names(error: BaseException) -> set[str]:
    return {base.__name__ for link in _chain(error) for base in type(link).__mro__}


def answer_of(error: BaseException) -> tuple[int, str]:
    """The HTTP status and S3 error code behind an exception, or 0 and the empty string."""
    for link in _chain(error):
        response = getattr(link, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            return status, response.get("Error", {}).get("Code", "")
        for name in ("status", "status_code", "code"):
            if isinstance(status := getattr(link, name, None), int):
                return status, ""
    return 0, ""


def may_pass(error: BaseException) -> bool:
    status, code = answer_of(error)
    names = _names(error)
    busy = status in (408, 429) or (status >= 500 and status != 501) or code in _PASSING_CODES
    return not names & _LASTING and (busy or bool(names & _PASSING))


def lacks_credentials(error: BaseException) -> bool:
    return bool(_names(error) & _NO_CREDENTIALS)


def lack_of_descriptors(error: BaseException) -> OSError | None:
    """The fault behind an exception, if it is that no more files or sockets may be opened."""
    faults = (link for link in _chain(error) if isinstance(link, OSError))
    return next((fault for fault in faults if fault.errno in OUT_OF_FILES), None)


def may_have_expired(error: BaseException) -> bool:
    """Whether other credentials might help. The reply to a HEAD has no body, and so tells only its status."""
    _, code = answer_of(error)
    return code in _STALE_CODES or code in ("400", "403")


def is_refusal(error: BaseException) -> bool:
    status, code = answer_of(error)
    forbidden = isinstance(error, PermissionError) or str(error).startswith("Forbidden")  # the latter from gcsfs
    return forbidden or status in (401, 403) or code in _REFUSED_CODES


class Retrier:
    """Repeats requests to one server, with growing pauses."""

    def __init__(self) -> None:
        self.reached = False
        self._random = random.Random()  # a job's or a trainer's seeded stream must not move

    async def __call__(self, request: Callable[[], Awaitable[T]]) -> T:
        attempts = 0
        deadline = None
        while True:
            try:
                result = await request()
            except Exception as error:
                self.reached = self.reached or not _names(error) & _UNREACHABLE
                if not may_pass(error):
                    raise
                attempts += 1
                deadline = deadline or time.monotonic() + PATIENCE
                if attempts >= (ATTEMPTS if self.reached else ATTEMPTS_UNREACHED) or time.monotonic() > deadline:
                    raise lack_of_descriptors(error) or GaveUp(f"{describe(error)} ({attempts} attempts)") from None
                log.debug("Retrying after %s", type(error).__name__)  # its text may hold a signed URL
                for link in _chain(error):  # its frames hold an upload's bytes, in a cycle, until the next collection
                    link.__traceback__ = None
            else:
                self.reached = True
                return result
            pause = min(FIRST_PAUSE * 2 ** (attempts - 1), LONGEST_PAUSE)
            await asyncio.sleep(pause * self._random.uniform(0.5, 1))


def describe(error: BaseException) -> str:
    """An exception on one line. It may hold secrets."""
    status, code = answer_of(error)
    text = " ".join(str(getattr(error, "message", None) or getattr(error, "strerror", None) or error).split())
    kind = code or (f"HTTP {status}" if status else type(error).__name__)
    return text if isinstance(error, GaveUp) else f"{kind}: {text}".rstrip(":. ")
