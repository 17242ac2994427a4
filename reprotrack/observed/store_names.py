"""How a run folder names an MLflow store. The observed process and the commands must agree on this."""

from __future__ import annotations

import os


def is_local(uri: str) -> bool:
    return uri.startswith(("sqlite", "file:"))


def is_bare_path(uri: str) -> bool:
    """MLflow takes a URI without a scheme for the folder of a file store."""
    return os.path.isabs(uri) or (":" not in uri and uri != "databricks")


def public_uri(uri: str) -> str:
    """Without user, password and query. Two URIs name the same store when this is equal."""
    if is_local(uri):
        return uri
    scheme, separator, rest = uri.partition("://")
    address = rest.rpartition("@")[2]  # a password can hold any character, "@" and "?" too
    return (scheme + separator + address).partition("?")[0].rstrip("/")


def folder_origin(folder: str | os.PathLike[str]) -> str:
    """Tells a folder from any copy of it. It is noted beside a store's URI, which only the original is trusted with."""
    return str(os.stat(folder).st_ino)
