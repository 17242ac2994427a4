"""Judges two files of arrays. An array's name is its site."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from reprotrack.diff.arrays import LONE_ARRAY, Array, read_arrays
from reprotrack.diff.verdict import Judgement, tolerance_problem
from reprotrack.numerics.difference import Tolerance
from reprotrack.numerics.digest import digest_bytes
from reprotrack.numerics.dtypes import DTYPES
from reprotrack.numerics.ulp import difference, to_float64
from reprotrack.results.comparison import Comparison, Divergence, Gap, Location, Measurement, Side, Subject
from reprotrack.schema.run import Note

_PIECE = 1 << 22  # bytes searched for NaN at a time


def compare_array_files(
    baseline: str | os.PathLike[str], candidate: str | os.PathLike[str], *, tolerance: Tolerance | None = None
) -> Comparison:
    if tolerance == Tolerance():
        tolerance = None
    a, b = read_arrays(baseline), read_arrays(candidate)
    if len(a) == len(b) == 1 and LONE_ARRAY in (*a, *b):  # a .npy file has no name to match
        name = next((name for name in (*a, *b) if name != LONE_ARRAY), LONE_ARRAY)
        a, b = ({name: next(iter(side.values()))} for side in (a, b))
    shared = [name for name in a if name in b]
    differing = {
        name: _measure(name, a[name], b[name], tolerance)
        for name in shared
        if a[name].form != b[name].form or not np.array_equal(a[name].data, b[name].data)
    }
    alone: dict[Side, list[str]] = {
        "baseline": [name for name in a if name not in b],
        "candidate": [name for name in b if name not in a],
    }
    gaps = tuple(Gap(side, _location(names[0]), len(names)) for side, names in alone.items() if names)
    judgement = _judge(list(differing.values()), gaps, sum(a[name].data.size for name in shared), tolerance)
    first = None
    for name, site in list(differing.items())[:1]:
        digests = [digest_bytes(side.data.data, side.dtype, side.shape) for side in (a[name], b[name])]
        first = Divergence(**vars(site), baseline_digest=digests[0], candidate_digest=digests[1])
    nan = next((name for name in shared if name not in differing and _holds_nan(a[name])), None)
    return Comparison(
        _subject(baseline),
        _subject(candidate),
        judgement.verdict,
        judgement.reason,
        first_divergence=first,
        differing_sites=tuple(differing.values()),
        beyond_tolerance=judgement.beyond,
        gaps=gaps,
        tolerance=tolerance,
        notes=(Note("nan", f"{nan} holds NaN in both files, with the same bits."),) if nan else (),
    )


def _subject(path: str | os.PathLike[str]) -> Subject:
    return Subject(os.fspath(path), "", str(Path(path).absolute()), 0)


def _location(name: str) -> Location:
    return Location("0", 0, "array", name)


def _measure(name: str, a: Array, b: Array, tolerance: Tolerance | None) -> Measurement:
    kinds = [DTYPES.get(side.dtype) for side in (a, b)]
    found = None
    if a.shape == b.shape and kinds[0] and kinds[1] and kinds[0].components == kinds[1].components:
        found = difference(a.data, b.data, a.dtype, candidate_dtype=b.dtype, tolerance=tolerance)
    return Measurement(**vars(_location(name)), baseline_form=a.form, candidate_form=b.form, difference=found)


def _judge(differing: list[Measurement], gaps: tuple[Gap, ...], size: int, tolerance: Tolerance | None) -> Judgement:
    if differing and not tolerance:
        return Judgement("diverged", f"first at {differing[0].site}")
    for site in differing:
        if problem := tolerance_problem(site):
            return Judgement("diverged", problem, site)
    if gaps:
        only = "; ".join(f"only the {gap.side} has {gap.first.site}" for gap in gaps)
        return Judgement("inconclusive", f"the files hold different arrays: {only}")
    if not size:
        return Judgement("inconclusive", "the files hold no values")
    if differing:
        return Judgement("within_tolerance", "every differing value was checked and is within the tolerance")
    return Judgement("identical", "every array has the same dtype, shape and bits")


def _holds_nan(array: Array) -> bool:
    if array.dtype not in DTYPES or DTYPES[array.dtype].kind != "float":
        return False
    pieces = (array.data[start : start + _PIECE] for start in range(0, array.data.size, _PIECE))
    return any(np.isnan(to_float64(piece, array.dtype)).any() for piece in pieces)
