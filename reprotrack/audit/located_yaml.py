"""Reads a YAML file into text, lists and mappings that remember their line.

No scalar gets a type here: `1.10`, `no`, `on` and `1e-3` stay as written until a key says what it needs.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from reprotrack.errors import ReprotrackError
from reprotrack.facts.redact import redact_text

MAX_BYTES = 1 << 20
MAX_NESTING = 32
MAX_VALUES = 200_000  # with every alias written out
MAX_CHARACTERS = 16 << 20  # likewise

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_TOO_DEEP = f"it nests deeper than {MAX_NESTING} levels. Flatten it."
_NULLS = ("", "~", "null", "Null", "NULL")
_TAGS = (None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")))
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")
_LOOKALIKE_SPACES = "\xa0\u2002\u2003\u2009\u200b\u202f\u3000"


@dataclass(frozen=True)
class Node:
    value: str | list[Node] | dict[str, Node] | None
    line: int
    key_line: int = 0  # of the key that holds it, in a mapping
    values: int = 1
    characters: int = 0
    depth: int = 0
    null_as: str = ""  # how a null was spelt, for where only text can be meant


class Mistake(Exception):
    """Something wrong at a line. Whoever knows the file's name turns it into a ReprotrackError."""

    def __init__(self, line: int, problem: str, slug: str = "bad-suite") -> None:
        super().__init__(line, problem, slug)
        self.line, self.problem, self.slug = line, problem, slug

    def located(self, path: Path) -> ReprotrackError:
        return ReprotrackError(redact_text(f"{path}, line {self.line}: {self.problem}"), self.slug)


def read_yaml(path: Path) -> Node:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ReprotrackError(
            f"cannot read the suite {path}: {error.strerror}. Give the path of a YAML file.", "no-suite"
        ) from None
    if len(data) > MAX_BYTES:
        raise ReprotrackError(f"{path} is larger than {MAX_BYTES:,} bytes. Split the suite.", "suite-too-large")
    text = _decode(data)
    try:
        # libyaml, where present, accepts the tabs between words that YAML allows and the pure parser does not.
        return _document(yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    except yaml.MarkedYAMLError as error:
        raise _syntax_mistake(error, text.split("\n")) from None


def _decode(data: bytes) -> str:
    encoding = next((name for mark, name in _BOMS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        problem = f"the byte 0x{data[error.start]:02x} is not {encoding.upper()}. Save the file as UTF-8."
        raise Mistake(line, problem) from None
    # Old DOS tools end a file with Ctrl-Z.
    text = re.sub("\r+\n|\r", "\n", text.lstrip("\ufeff").removesuffix("\x1a"))
    if found := _FORBIDDEN.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise Mistake(line, f"YAML does not allow the character U+{ord(found[0]):04X}. Remove it.")
    if found := re.search(rf"^[ -]*(?:\w[\w.-]*:)?([{_LOOKALIKE_SPACES}])", text, re.MULTILINE):
        line = text.count("\n", 0, found.start()) + 1
        raise Mistake(line, f"it has U+{ord(found[1]):04X}, which only looks like a space. Type a plain space.")
    return re.sub(r"^[ \t]+$", "", text, flags=re.MULTILINE)


def _syntax_mistake(error: yaml.MarkedYAMLError, lines: list[str]) -> Mistake:
    mark = error.problem_mark or error.context_mark
    index = min(mark.line if mark else 0, len(lines) - 1)
    if re.match(r"[ -]*\t", lines[index]):
        return Mistake(index + 1, "it is indented with a tab, which YAML does not allow. Use spaces.")
    if lines[index].startswith("```"):
        return Mistake(index + 1, "this is a Markdown code fence, not YAML. Remove it, and the one that closes it.")
    if "nesting depth" in str(error.problem):  # libyaml's own limit, met while it looks ahead
        return Mistake(index + 1, _TOO_DEEP, "suite-too-large")
    context = (
        f" {error.context} from line {error.context_mark.line + 1}" if error.context and error.context_mark else ""
    )
    return Mistake(
        index + 1,
        f"this is not valid YAML ({error.problem}{context}). Check the indentation, and put single quotes "
        "around a value that holds a colon, a backslash or a bracket.",
    )


def _line(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 1


def _document(events: Iterator[yaml.Event]) -> Node:
    found = Node(None, 1)
    for event in events:
        if isinstance(event, yaml.NodeEvent):
            node = _node(event, events, {}, 0)
            if node.value is not None and found.value is not None:
                raise Mistake(node.line, "a second YAML document starts here. Keep one suite in a file.")
            found = found if node.value is None else node
    return found


def _node(event: yaml.NodeEvent, events: Iterator[yaml.Event], anchors: dict[str, Node], depth: int) -> Node:
    line = _line(event)
    if isinstance(event, yaml.AliasEvent):
        if event.anchor not in anchors:
            raise Mistake(line, f"*{event.anchor} names no anchor that ends above it. Quote it if it is text.")
        return anchors[event.anchor]
    if (tag := getattr(event, "tag", None)) not in _TAGS:
        raise Mistake(line, f"a suite cannot use the YAML tag {tag}. Remove it, or quote the value.")
    if isinstance(event, yaml.ScalarEvent):
        is_null = event.value in _NULLS and not event.style and not str(tag).endswith("str")
        node = (
            Node(None, line, null_as=event.value) if is_null else Node(event.value, line, characters=len(event.value))
        )
    else:
        node = _collection(event, events, anchors, depth)
    if event.anchor:
        anchors[event.anchor] = node
    return node


def _collection(start: yaml.Event, events: Iterator[yaml.Event], anchors: dict[str, Node], depth: int) -> Node:
    too_deep = Mistake(_line(start), _TOO_DEEP, "suite-too-large")
    if depth >= MAX_NESTING:
        raise too_deep
    items: list[Node] = []
    values, characters = 1, 0
    while isinstance(event := next(events), yaml.NodeEvent):
        items.append(item := _node(event, events, anchors, depth + 1))
        values, characters = values + item.values, characters + item.characters
        if values > MAX_VALUES or characters > MAX_CHARACTERS:
            problem = f"with its aliases written out it has more than {MAX_VALUES:,} values or 16 MiB. Split the suite."
            raise Mistake(_line(event), problem, "suite-too-large")
    deepest = 1 + max((item.depth for item in items), default=0)
    if depth + deepest > MAX_NESTING:
        raise too_deep
    value = _mapping(items) if isinstance(start, yaml.MappingStartEvent) else items
    return Node(value, _line(start), values=values, characters=characters, depth=deepest)


def _mapping(items: list[Node]) -> dict[str, Node]:
    own: dict[str, Node] = {}
    for key, item in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key.value, str):
            raise Mistake(key.line, "a key must be text. Quote it, or the value that holds these braces.")
        if key.value in own:
            first = own[key.value].key_line
            raise Mistake(key.line, f'"{key.value}" was already given on line {first}. Keep one, or start a new item.')
        own[key.value] = replace(item, key_line=key.line)
    merged: dict[str, Node] = {}
    if merge := own.pop("<<", None):
        for source in reversed(merge.value) if isinstance(merge.value, list) else [merge]:
            if not isinstance(source.value, dict):
                raise Mistake(merge.key_line, "<< takes a mapping, or a list of them.")
            merged.update(source.value)
    return {**merged, **own}
