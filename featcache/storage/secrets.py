"""Keep passwords, keys and tokens out of names and messages."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

_LOGIN = re.compile(
    r"""
    (?: (?<=s3://) | (?<=gs://) | (?<=://) (?! [^/:@]*:\d*/ ) )     # `host:8080/a@b` holds no password
    [^/:@\s\[]* : (?!:) (?: (?!://) [^@\s] )* (?: @[^/@\s]* )* @    # a password may hold a slash or an @
    | (?: (?<=http://) | (?<=https://) ) [^/\s?]* @                 # here a lone user name is often a token
    """,
    re.VERBOSE,
)
# Elsewhere a `?` without a `=` is a glob's.
_QUERY = re.compile(r"(https?://[^\s?]*)\?(\S*)|(://[^\s?]*)\?([^\s/=]*=\S*)")
_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_HARMLESS = ("endpoint_url", "host", "profile", "project", "region_name")


def public_url(text: str) -> str:
    """A URL, or a text with URLs in it, without logins and query strings."""
    return _QUERY.sub(lambda match: match[1] or match[3], _LOGIN.sub("", text))


def redact(text: str, url: str, options: Mapping[str, object]) -> str:
    """Another library's or a server's message, without whatever secret of `url` and `options` it repeats."""
    found = {*_in_url(url), *_in_options(options), *(os.environ.get(name, "") for name in _VARIABLES)}
    text = public_url(text)
    for secret in sorted(found | set(map(unquote, found)), key=len, reverse=True):
        if len(secret) > 3:
            text = text.replace(secret, "***")
    return text


def _in_url(url: str) -> Iterator[str]:
    for login in _LOGIN.findall(url):
        yield from login[:-1].split(":", 1)
    for match in _QUERY.finditer(url):
        yield from (pair.split("=", 1)[-1] for pair in (match[2] or match[4] or "").split("&"))


def _in_options(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _in_url(str(item)) if name in _HARMLESS else _in_options(item)
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _in_options(item)
    elif isinstance(value, str):
        yield from (value, value.rpartition(" ")[2])  # as in "Bearer TOKEN"
