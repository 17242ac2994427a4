"""Which MLflow store is in use, and how to name it safely. Needs only the standard library."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote

from reprotrack.schema.run import home

DEFAULT_EXPERIMENT = "reprotrack"

_SQLITE = re.compile(r"(sqlite(?:\+\w+)?:///)([^?]+)(\?.*)?", re.S)
_CREDENTIALS = re.compile(r"(?<=://)(.*)@", re.S)

Folder = str | os.PathLike[str] | None


def chosen_uri(environ: Mapping[str, str] | None = None) -> str | None:
    return (os.environ if environ is None else environ).get("MLFLOW_TRACKING_URI", "").strip() or None


def tracking_uri(cwd: Folder = None) -> str:
    """`$MLFLOW_TRACKING_URI` made absolute, or the embedded store. It can hold a password: show `public_uri`."""
    uri = chosen_uri()
    return absolute_uri(uri, cwd) if uri else embedded_uri(cwd)


def embedded_uri(cwd: Folder = None) -> str:
    folder = home(cwd) if os.environ.get("REPROTRACK_HOME") else Path(cwd or os.getcwd())
    return sqlite_uri(folder / "mlflow.db")


def absolute_uri(uri: str, cwd: Folder = None) -> str:
    base = os.path.abspath(cwd or os.getcwd())
    if (match := _SQLITE.fullmatch(uri)) and (path := sqlite_path(uri)):
        return sqlite_uri(Path(base, path)) + (match[3] or "")
    if uri.startswith("file:"):
        return Path(os.path.realpath(Path(base, unquote(re.sub("^file:(//(localhost)?)?", "", uri))))).as_uri()
    if os.path.isabs(uri) or (":" not in uri and uri != "databricks"):
        return Path(os.path.realpath(Path(base, uri))).as_uri()
    return uri.rstrip("/")


def sqlite_uri(path: Path) -> str:
    text = Path(os.path.realpath(path)).as_posix()
    if _is_escaped(text):
        text = text.replace("%", "%25").replace("?", "%3F")
    return f"sqlite:///{text}"


def sqlite_path(uri: str) -> Path | None:
    match = _SQLITE.fullmatch(uri)
    if not match or match[2] == ":memory:":
        return None
    return Path(unquote(match[2]) if _is_escaped(match[2]) else match[2])


def _is_escaped(path: str) -> bool:
    """SQLAlchemy decodes percent signs in a database's path from 2.1 on."""
    if "%" not in path and "?" not in path:
        return False
    from importlib.metadata import version

    return tuple(map(int, version("sqlalchemy").split(".")[:2])) >= (2, 1)


def is_local(uri: str) -> bool:
    return uri.startswith(("sqlite", "file:"))


def is_server(uri: str) -> bool:
    return uri.lower().startswith(("http://", "https://"))


def public_uri(uri: str) -> str:
    """Without user, password and query. Two URIs name the same store when this is equal."""
    return uri if is_local(uri) else _CREDENTIALS.sub("", uri).partition("?")[0].rstrip("/")


def without_credentials(text: str, uri: str) -> str:
    """MLflow's and the drivers' errors quote the URI, whole or in pieces."""
    if is_local(uri):
        return text
    text = text.replace(uri, public_uri(uri))
    secrets = [os.environ.get(f"MLFLOW_TRACKING_{name}", "") for name in ("PASSWORD", "TOKEN")]
    if match := _CREDENTIALS.search(uri):
        text = text.replace(match[0], "")
        secrets += [match[1].split(":", 1)[-1], *re.split("[/@#?]", match[1].split(":", 1)[-1])]
    secrets += [pair.partition("=")[2] for pair in _CREDENTIALS.sub("", uri).partition("?")[2].split("&")]
    for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
        if len(secret) > 3:
            text = text.replace(secret, "***")
    return text


def artifact_root(uri: str, cwd: Folder = None) -> Path | None:
    """Where a new experiment's artifacts go; None where the store decides.

    For a database MLflow would pick a folder under whichever working folder created the experiment.
    """
    if is_server(uri) or uri.startswith(("file:", "databricks")):
        return None
    path = sqlite_path(uri)
    if path is None or (uri == embedded_uri(cwd) and not chosen_uri()):
        return home(cwd) / "artifacts"
    return path.with_name(f"{path.name}-artifacts")
