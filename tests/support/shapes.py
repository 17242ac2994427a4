"""Holds every command's JSON to the fields and types that were released.

`tests/public/shapes/COMMAND.json` maps the path of each object, such as `.jobs[].baseline`, to its fields. A field
lists the types that it may have besides null: "any" leaves that open, and "absent" makes it optional. A new field is
no break; add it here once it is meant to stay.
"""

import json
from functools import cache
from pathlib import Path

SHAPES = Path(__file__).parents[1] / "public" / "shapes"
TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}


def type_name(value):
    return TYPES.get(type(value), "null")


def objects_in(value, path=""):
    if isinstance(value, dict):
        yield path or ".", value
        for key, item in value.items():
            yield from objects_in(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from objects_in(item, f"{path}[]")


@cache
def released_shape(command):
    return json.loads((SHAPES / f"{command}.json").read_text())


def breaks(command, body):
    """The released fields that `body` lacks, or gives another type."""
    found = set()
    for path, fields in objects_in(body):
        for key, types in released_shape(command).get(path, {}).items():
            actual = type_name(fields[key]) if key in fields else "absent"
            allowed = {"null", *types.split()}
            if "any" in allowed:
                allowed.update(TYPES.values())
            not_finite = "number" in allowed and fields.get(key) in ("nan", "inf", "-inf")
            if actual not in allowed and not not_finite:
                found.add(f"{path} {key} is {actual}, not {types}")
    return sorted(found)
