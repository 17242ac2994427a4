"""Tells whether the hidden parts of a file changed, and brings a data file's back for a trial, for this user alone.

What looks like a secret in a corpus is usually data. But a plain hash of it would let anybody who has the record guess
a weak password. So a record holds only a tag, "KEY-NAME:MAC". The MAC is BLAKE2b of the whole file, keyed with random
bytes that stay in the user's cache folder.

The whole copy stays in that folder too, encrypted with SHAKE-256 of the key and the tag. So no two contents share a key
stream, and neither the record nor the cache folder tells the content without the other.
"""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from reprotrack.cache import cache_folder, create_private, keep_newest
from reprotrack.errors import swallowed

MOST_COPIES = 256
_KEY_BYTES = 32


def tag_of(content: bytes) -> str | None:
    """None where no key can be kept."""
    key = _key()
    if key is None:
        return None
    key_name = hashlib.blake2b(key=key, digest_size=4, person=b"name").hexdigest()
    mac = hashlib.blake2b(content, key=key, digest_size=16, person=b"content").hexdigest()
    return f"{key_name}:{mac}"


def are_comparable(tag: str | None, other: str | None) -> bool:
    """Whether both were made, and with one key."""
    return tag is not None and other is not None and tag.partition(":")[0] == other.partition(":")[0]


def tags_differ(tag: str | None, other: str | None) -> bool:
    return are_comparable(tag, other) and tag != other


def keep_whole(content: bytes, tag: str) -> None:
    """The copies that were recorded longest ago make room."""
    key = _key()
    if key is None:
        return
    path = _path_of_copy(tag)
    try:
        create_private(path, _crypt(content, key, tag))
        os.utime(path)
        keep_newest(path.parent, "*.copy", MOST_COPIES)
    except OSError as error:
        swallowed(error)


def whole_copy(tag: str) -> bytes | None:
    key, path = _key(), _path_of_copy(tag)
    if key is None or not os.access(path, os.R_OK):
        return None
    content = _crypt(path.read_bytes(), key, tag)
    return content if tag_of(content) == tag else None


def _crypt(content: bytes, key: bytes, tag: str) -> bytes:
    """Encrypts, or decrypts."""
    stream = hashlib.shake_256(key + tag.encode(errors="replace")).digest(len(content))
    return (int.from_bytes(content, "big") ^ int.from_bytes(stream, "big")).to_bytes(len(content), "big")


def _folder() -> Path:
    return cache_folder() / "hidden"


def _path_of_copy(tag: str) -> Path:
    name = hashlib.blake2b(tag.encode(errors="replace"), digest_size=16).hexdigest()
    return _folder() / f"{name}.copy"


def _key() -> bytes | None:
    path = _folder() / "key"
    try:
        create_private(path, os.urandom(_KEY_BYTES))
        key = path.read_bytes()
    except OSError as error:
        swallowed(error)
        return None
    return key if len(key) == _KEY_BYTES else None
