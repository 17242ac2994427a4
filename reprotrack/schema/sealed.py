"""JSON files that carry their own checksum, and are replaced atomically."""

from __future__ import annotations

import _thread
import json
import os
import re
import stat
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from xxhash import xxh3_64_hexdigest

from reprotrack.errors import DamagedRecord, ReprotrackError
from reprotrack.schema import limits

FORMAT = 1

T = TypeVar("T")
_SURROGATE = re.compile("[\ud800-\udfff]")


def write_atomically(path: Path, data: bytes) -> None:
    scratch = path.with_name(f".{path.name}.{os.getpid()}.{_thread.get_ident()}.tmp")
    try:
        scratch.write_bytes(data)
        os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def open_regular(path: Path) -> BinaryIO:
    """Opens a record's file, refusing links and pipes: they could leak another file or hang the reader."""
    try:
        if not stat.S_ISREG(path.lstat().st_mode) or path.parent.is_symlink():
            raise DamagedRecord(path, "it is not a regular file")
        return path.open("rb")
    except FileNotFoundError:
        raise DamagedRecord(path, "the file is missing") from None
    except OSError as error:
        raise ReprotrackError(f"cannot read {path}: {error.strerror}. Check its permissions.", "unreadable") from None


def read_limited(path: Path, limit: int) -> bytes:
    with open_regular(path) as file:
        size = os.fstat(file.fileno()).st_size
        if size > limit:
            raise DamagedRecord(path, f"it has {size:,} bytes and the limit is {limit:,}")
        return file.read(size)


def encodable(text: str) -> str:
    """Spells out the lone surrogates that undecodable paths and variables leave in a string."""
    return _SURROGATE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return encodable(value)
    if isinstance(value, dict):
        return {encodable(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "__dataclass_fields__"):
        return _plain(vars(value))
    return value


def _checksum(body: dict[str, Any]) -> str:
    return xxh3_64_hexdigest(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


def write_sealed(path: Path, value: object) -> None:
    """Writes a dataclass or a dict."""
    body = {"format": FORMAT, **_plain(value)}
    write_atomically(path, json.dumps({**body, "checksum": _checksum(body)}, indent=1, allow_nan=False).encode())


def _nests_too_deeply(body: Any) -> bool:
    level = [body]
    for _ in range(limits.JSON_NESTING):
        groups = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for group in groups for item in group if isinstance(item, dict | list)]
    return bool(level)


def read_sealed(path: Path, kind: type[T]) -> T:
    import msgspec  # only readers load it; the observed process never does

    too_deep = f"it nests deeper than {limits.JSON_NESTING} levels"
    try:
        body = json.loads(read_limited(path, limits.JSON_BYTES))
    except RecursionError:
        raise DamagedRecord(path, too_deep) from None
    except ValueError as error:
        raise DamagedRecord(path, f"it is not valid JSON ({error})") from None
    if not isinstance(body, dict) or type(body.get("format")) is not int or body["format"] < 1:
        raise DamagedRecord(path, "it has no format number")
    if body["format"] > FORMAT:
        raise ReprotrackError(
            f"{path} has format {body['format']}, newer than this version reads ({FORMAT}). Upgrade reprotrack.",
            "newer-format",
        )
    if _nests_too_deeply(body):
        raise DamagedRecord(path, too_deep)
    if body.pop("checksum", None) != _checksum(body):
        raise DamagedRecord(path, "its checksum does not match")
    try:
        return msgspec.convert(_plain(body), kind)
    except msgspec.ValidationError as error:
        raise DamagedRecord(path, str(error)) from None
