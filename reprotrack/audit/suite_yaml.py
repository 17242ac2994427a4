"""Reads a suite file into PyYAML's nodes, which know their lines.

No scalar is converted here: `1.10`, `no`, `on` and `1e-3` stay as written until a key says what it needs.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from reprotrack.errors import ReprotrackError

MAX_BYTES = 1 << 20
MAX_NESTING = 32
MAX_VALUES = 200_000  # with every alias written out
MAX_CHARACTERS = 16 << 20  # likewise

# libyaml, where present, accepts the tabs between words that YAML allows and the pure parser does not.
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULL_TAG = "tag:yaml.org,2002:null"
_ALLOWED_TAG = re.compile(r"!|tag:yaml\.org,2002:(str|int|float|bool|null|seq|map)")
# As indentation, or after a dash or a key's colon, these make YAML read another structure than the eye does.
_LOOKALIKE_SPACE = re.compile(r"(?:-|\w[\w.-]*:)?([\xa0\u2002\u2003\u2009\u200b\u202f\u3000])")


class SuiteMistake(Exception):
    """Something wrong at a line. `read_suite` adds the file's name and raises it as a ReprotrackError."""

    def __init__(self, line: int, problem: str, slug: str = "bad-suite") -> None:
        super().__init__(line, problem, slug)
        self.line = line
        self.problem = problem
        self.slug = slug


@dataclass(frozen=True)
class SuiteEntry:
    """A YAML node, with the name and the line by which a message points to it."""

    name: str  # its key, or words such as "a job"
    line: int
    node: yaml.Node

    @property
    def is_null(self) -> bool:
        return self.node.tag == _NULL_TAG

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    @property
    def is_text(self) -> bool:
        return isinstance(self.node, yaml.ScalarNode) and not self.is_null

    @property
    def written(self) -> str:
        """A scalar as it is spelt, even `null` or `~`. Empty for a list or a mapping."""
        return self.node.value if isinstance(self.node, yaml.ScalarNode) else ""

    def called(self, name: str) -> SuiteEntry:
        return replace(self, name=name)

    def wrong(self, expected: str) -> SuiteMistake:
        found = f'"{self.written[:80]}"'
        if self.is_list:
            found = "a list"
        elif self.is_mapping:
            found = "a mapping"
        elif self.is_null:
            found = "empty"
        return SuiteMistake(self.line, f"{self.name} is {found}. It must be {expected}.")

    def as_list(self) -> list[SuiteEntry]:
        """A single value counts as a list of one."""
        if not self.is_list:
            return [self]
        return [SuiteEntry(self.name, _line(item), item) for item in self.node.value]

    def as_mapping(self) -> dict[str, SuiteEntry]:
        """With what `<<` merges in."""
        if not self.is_mapping:
            raise self.wrong("a mapping, such as {key: value}")
        own: dict[str, SuiteEntry] = {}
        for key_node, value_node in self.node.value:
            key = SuiteEntry("a key", _line(key_node), key_node)
            if not key.is_text:
                raise SuiteMistake(key.line, "a key must be text. Quote it, or the value that holds these braces.")
            if key.written in own:
                raise given_twice(key.written, own[key.written], key)
            own[key.written] = SuiteEntry(key.written, key.line, value_node)
        merged: dict[str, SuiteEntry] = {}
        if "<<" in own:
            for source in reversed(own.pop("<<").as_list()):  # the first one wins
                merged |= source.as_mapping()
        return merged | own


def given_twice(key: str, first: SuiteEntry, second: SuiteEntry) -> SuiteMistake:
    return SuiteMistake(second.line, f'"{key}" was already given on line {first.line}. Keep one, or start a new item.')


def compose_suite(path: Path) -> SuiteEntry:
    """The file's one document. It is within the limits, so it is safe to walk by recursion."""
    content = _read_bytes(path)
    try:
        _check_events(yaml.parse(content, _LOADER))
        # Not `compose`, which would refuse the empty document that a last line of "---" starts.
        documents = [node for node in yaml.compose_all(content, _LOADER) if node.tag != _NULL_TAG]
    except yaml.reader.ReaderError as error:
        raise _character_mistake(error, content) from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_mistake(error, content) from None
    if not documents:
        return SuiteEntry("a suite", 1, yaml.ScalarNode(_NULL_TAG, ""))
    if len(documents) > 1:
        raise SuiteMistake(_line(documents[1]), "a second YAML document starts here. Keep one suite in a file.")
    _check_with_aliases_written_out(documents[0])
    return SuiteEntry("a suite", _line(documents[0]), documents[0])


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ReprotrackError(
            f"cannot read the suite {path}: {error.strerror}. Give the path of a YAML file.", "no-suite"
        ) from None
    if len(content) > MAX_BYTES:
        raise ReprotrackError(f"{path} is larger than {MAX_BYTES:,} bytes. Split the suite.", "suite-too-large")
    return content


def _line(marked: yaml.Node | yaml.Event) -> int:
    return marked.start_mark.line + 1 if marked.start_mark else 1


def _check_events(events: Iterable[yaml.Event]) -> None:
    """This comes before composing, because libyaml's composer recurses in C, where deep nesting is a crash."""
    depth = 0
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        elif isinstance(event, yaml.ScalarEvent) and not event.style:
            _check_spaces(event)
        if depth > MAX_NESTING:
            raise _too_deep(_line(event))
        tag = getattr(event, "tag", None)
        if tag and not _ALLOWED_TAG.fullmatch(tag):
            raise SuiteMistake(_line(event), f"a suite cannot use the YAML tag {tag}. Remove it, or quote the value.")


def _check_spaces(unquoted: yaml.ScalarEvent) -> None:
    if space := _LOOKALIKE_SPACE.match(unquoted.value):
        problem = f"it has U+{ord(space[1]):04X}, which only looks like a space. Type a plain space."
        raise SuiteMistake(_line(unquoted), problem)


def _check_with_aliases_written_out(root: yaml.Node) -> None:
    """An alias shares its anchor's node, so a small file can stand for a huge tree, or for an endless one."""
    values = 1
    characters = 0
    pending = [(root, 1)]
    while pending:
        node, depth = pending.pop()
        if isinstance(node, yaml.ScalarNode):
            characters += len(node.value)
        elif depth > MAX_NESTING:
            raise _too_deep(_line(node))
        else:
            children = _children(node)
            values += len(children)
            pending += [(child, depth + 1) for child in children]
        if values > MAX_VALUES or characters > MAX_CHARACTERS:
            problem = f"with its aliases written out it has more than {MAX_VALUES:,} values or 16 MiB. Split the suite."
            raise SuiteMistake(_line(node), problem, "suite-too-large")


def _children(collection: yaml.Node) -> list[yaml.Node]:
    if isinstance(collection, yaml.MappingNode):
        return [node for pair in collection.value for node in pair]
    return collection.value


def _too_deep(line: int) -> SuiteMistake:
    problem = f"it nests deeper than {MAX_NESTING} levels, or an alias stands inside its own anchor. Flatten it."
    return SuiteMistake(line, problem, "suite-too-large")


def _character_mistake(error: yaml.reader.ReaderError, content: bytes) -> SuiteMistake:
    line = content.count(b"\n", 0, error.position) + 1
    # NUL is not allowed either, but nobody types one: it comes from an encoding with wider characters.
    if "not allowed" in error.reason and error.character:
        return SuiteMistake(line, f"YAML does not allow the character U+{error.character:04X}. Remove it.")
    return SuiteMistake(
        line,
        "the file's encoding is neither UTF-8 nor UTF-16 with a byte order mark; it may be Latin-1, Windows-1252 or "
        "UTF-32. Save the file as UTF-8.",
    )


def _syntax_mistake(error: yaml.MarkedYAMLError, content: bytes) -> SuiteMistake:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    source = b"".join(content.splitlines()[line - 1 : line])
    if re.match(rb"[ -]*\t", source):
        return SuiteMistake(line, "it is indented with a tab, which YAML does not allow. Use spaces.")
    if source.startswith(b"```"):
        return SuiteMistake(line, "this is a Markdown code fence, not YAML. Remove it, and the one that closes it.")
    problem = str(error.problem)
    if "nesting depth" in problem:  # libyaml's own limit, met while it looks ahead
        return _too_deep(line)
    if "undefined alias" in problem:
        return SuiteMistake(line, "a value that starts with * names no anchor above it. Quote it if it is text.")
    if error.context and error.context_mark:
        problem += f", {error.context} from line {error.context_mark.line + 1}"
    return SuiteMistake(
        line,
        f"this is not valid YAML ({problem}). Check the indentation, and put single quotes around a value that holds "
        "a colon, a backslash, a bracket or a star.",
    )
