"""Keep the passwords and tokens in a URI out of files and messages."""

import re
from typing import NamedTuple
from urllib.parse import unquote


class _UriParts(NamedTuple):
    scheme: str
    credentials: str
    host_and_path: str
    query: str


def strip_secrets(uri: str) -> str:
    """Return `uri` without its credentials and query string. A local path is unchanged."""
    if _is_local(uri):
        return uri
    parts = _split_uri(uri)
    return parts.scheme + parts.host_and_path


def hide_secrets(text: str, uri: str) -> str:
    """Return `text`, such as a library's error, with each secret in `uri` replaced by `***`."""
    if _is_local(uri):
        return text
    parts = _split_uri(uri)
    # A library may split the URI at other delimiters, and quote any of the resulting tokens.
    query_values = re.sub(r"[^?&;=]*=", ":", parts.query)
    tokens = re.split(r"[:/@?#&;]", f"{parts.credentials}:{query_values}")
    for token in sorted({*tokens, *map(unquote, tokens)} - {""}, key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(token)}(?![^\W_])", "***", text, flags=re.IGNORECASE)
    return text


def _is_local(uri: str) -> bool:
    return uri.startswith("/") or bool(re.fullmatch(r"(sqlite|file):///[^?]*", uri))


def _split_uri(uri: str) -> _UriParts:
    """Split `uri`. A password may contain any character, so credentials extend to the last `@`."""
    match = re.fullmatch(r"([\w+.-]+://)?(.*@)?([^?#;]*)(.*)", uri, re.DOTALL)
    assert match
    scheme, credentials, host_and_path, query = match.groups("")
    if "?" in credentials:  # the `@` may be in the query, so nothing after the scheme is safe
        return _UriParts(scheme, credentials + host_and_path, "", query)
    return _UriParts(scheme, credentials, host_and_path, query)
