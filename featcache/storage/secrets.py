"""Keep passwords, keys and tokens out of names and messages."""

from __future__ import annotations

import functools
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
_SIGNED_PART = re.compile(
    r"[?&](x-amz-[\w-]+|x-goog-[\w-]+|[\w-]*(signature|token|secret|password|key(id)?)|sig|s[epv]|expires|auth)=[^&\s]*",
    re.IGNORECASE,
)
_SECRET_WORDS = {"secret", "password", "passwd", "passphrase", "credential", "credentials", "apikey", "authorization"}
_SECRET_ENDINGS = {"auth", "pwd", "bearer", "cookie", "cookies", "secrets"}
_ABOUT_A_SECRET = {"length", "len", "size", "count", "name", "type", "column", "field"}
_OF_ACCESS = {
    "api",
    "access",
    "private",
    "auth",
    "session",
    "refresh",
    "license",
    "account",
    "hf",
    "hub",
    "huggingface",
}
_OF_ACCESS |= {"aws", "gcs", "azure", "sas", "github", "gh", "openai", "anthropic", "wandb", "slack", "bearer"}
_OF_DATA = {"pad", "eos", "bos", "unk", "sep", "cls", "mask", "start", "end", "stop", "special", "blank", "prefix"}
_OF_DATA |= {"sort", "label", "image", "text", "audio", "input", "output", "target", "feature", "data", "cache", "id"}
_OF_DATA |= {
    "sample",
    "scene",
    "scenario",
    "log",
    "lidar",
    "track",
    "primary",
    "group",
    "join",
    "split",
    "state",
    "per",
}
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


def _words(name: str) -> list[str]:
    """Of the last part of a name such as `cfg.hub['accessToken']`."""
    last = re.split(r"[.\[]", name)[-1]
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", last)]


@functools.lru_cache(4096)
def may_be_credential(name: str) -> bool:
    """Whether a value of this name must not be written down as it is."""
    words = _words(name)
    if not words or words[-1] in _ABOUT_A_SECRET:
        return False
    if _SECRET_WORDS.intersection(words) or words[-1] in _SECRET_ENDINGS or words[-3:] == ["access", "key", "id"]:
        return True
    return words[-1] in ("key", "token") and not _OF_DATA.intersection(words)


def is_credential(name: str, value: object) -> bool:
    """Whether nothing at all is to be recorded of it. A `key` or a `token` may be data, so there the value decides."""
    if type(value) is str and len(value) >= 8 and value in _secrets_in_environment():
        return True
    if not may_be_credential(name) or isinstance(value, (bool, float)):
        return False
    words = _words(name)
    if words[-1] not in ("key", "token"):
        return True
    if not isinstance(value, (str, bytes, type(None))):
        return False
    if _OF_ACCESS.intersection(words):
        return True
    text = value.decode("latin-1") if isinstance(value, bytes) else value or ""
    return bool(re.fullmatch(r"[\w+/=.:~-]{6,}" if words[-1] == "token" else r"(?=.*\d)[\w+/=.:~-]{12,}", text))


def _secrets_in_environment() -> frozenset[str]:
    return frozenset(os.environ[name] for name in _credential_variables(tuple(os.environ)))


@functools.lru_cache(1)
def _credential_variables(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if name != "PWD" and may_be_credential(name)]


def without_secrets(text: str) -> str:
    """A text whose URLs have no login and no signature, but still the parts of their queries that choose the data."""
    if "://" not in text:
        return text
    return _SIGNED_PART.sub("", _LOGIN.sub("", text))


def is_shown(name: str, text: str) -> bool:
    """False for a setting, as a plan spells it, in which release 1 wrote out a credential."""
    keys = re.findall(r"""['"]([\w-]+)['"]:""", text)  # of a dict, or of JSON
    return not (is_credential(name, text.strip("'")) or any(map(may_be_credential, keys)))
