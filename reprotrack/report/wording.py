"""The words and the layout that every report shares, so that one thing reads the same everywhere."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterable, Iterator, Sequence
from os.path import commonprefix
from typing import Protocol

from reprotrack.numerics.difference import Difference, L2Error
from reprotrack.numerics.dtypes import DTYPES
from reprotrack.results.comparison import Comparison, Divergence, Location, Measurement, WrittenFile
from reprotrack.results.public_comparison import PublicLocation
from reprotrack.schema.selection import Selection
from reprotrack.schema.sites import RESULT_PHASES, Form, site_label
from reprotrack.schema.trace_format import SIDE, is_helper
from reprotrack.text import first_few, shortened

WHAT_VERIFY_ASKS = "(is it only rounding, or a bug?)"
VALUE_WIDTH = 40  # characters of a fact's value in a line of text

_AT_THE_END = {"final": "final state", "file": "written file"}
# The phases that a user knows by one name.
_COVERED_WORDS = {
    "init": "weights",
    "input": "inputs",
    "forward": "outputs",
    "loss": "losses",
    "gradient": "gradients",
    "parameter": "weights",
    "buffer": "buffers",
    "optimizer": "optimizer state",
    "watch": "watched values",
    "saved": "saved values",
    "final": "final state",
}


class DifferingFact(Protocol):
    """A suspect, a cause or any other fact that differs. A value is None where that run has no such fact."""

    @property
    def id(self) -> str: ...

    @property
    def baseline(self) -> str | None: ...

    @property
    def candidate(self) -> str | None: ...


def one_line(text: str) -> str:
    """Spells out line breaks, so that a user's value cannot pass for a line of the report."""
    return text.replace("\n", "\\n")


def labelled(label: str, lines: Iterable[str]) -> Iterator[str]:
    """Puts a label in the left column, beside the first line only."""
    for line in lines:
        yield f"{label:<9} {one_line(line)}".rstrip()
        label = ""


def aligned(rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """A table's lines. A row may stop short, and its last cell then runs on without widening the column."""
    table = [[one_line(cell) for cell in row] for row in rows]
    widths = [0] * max(map(len, table), default=0)
    for row in table:
        for column, cell in enumerate(row[:-1]):
            widths[column] = max(widths[column], len(cell))
    for row in table:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def count(number: int, noun: str) -> str:
    """`1 step`, `2,000 steps`."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"


def verdict_text(verdict: str) -> str:
    return verdict.upper().replace("_", " ")


def fact_text(fact: DifferingFact, width: int = VALUE_WIDTH) -> str:
    """`arg.lr  0.1 → 0.2`, or `code.train.py  changed`."""
    change = file_change(fact) or change_text(fact.baseline, fact.candidate, width)
    return one_line(f"{fact.id}  {change}")


def file_change(fact: DifferingFact) -> str | None:
    """Words for a file, whose values are hashes that would tell a reader nothing. None for any other fact."""
    if not fact.id.startswith(("file.", "code.")):
        return None
    if fact.baseline is None:
        return "only in the candidate"
    if fact.candidate is None:
        return "only in the baseline"
    return "changed"


def change_text(baseline: str | None, candidate: str | None, width: int = VALUE_WIDTH) -> str:
    return " → ".join(value_texts(baseline, candidate, width))


def value_texts(baseline: str | None, candidate: str | None, width: int) -> tuple[str, str]:
    """Both values in at most `width` characters. Long ones are cut around the place where they begin to differ."""
    equal_start = len(commonprefix([baseline or "", candidate or ""]))  # noqa: RUF071  (these are not paths)

    def shown(value: str | None) -> str:
        if value is None:
            return "(absent)"
        text = value or '""'
        if len(text) > width and equal_start > width // 2:
            text = "…" + text[equal_start - width // 4 :]
        return shortened(text, width)

    return shown(baseline), shown(candidate)


def place_text(at: Location) -> str:
    """`step 3, forward, fc, call 2, rank 1`."""
    if at.phase == "array":
        return at.site
    is_aside = at.trace == SIDE
    parts = [] if is_aside or at.phase in _AT_THE_END else [f"step {at.step}"]
    parts.append(_AT_THE_END.get(at.phase, at.phase))
    if at.label != at.phase:
        parts.append(at.label)
    if at.call and not is_aside and at.phase not in RESULT_PHASES:
        parts.append(f"call {at.call + 1}")
    if (is_aside and at.phase not in RESULT_PHASES) or is_helper(at.trace):
        parts.append("in another thread or process")
    elif at.no_grad:
        parts.append("without gradients")
    if at.rank:
        parts.append(f"rank {at.rank}")
    return ", ".join(parts)


def bytes_text(size: int) -> str:
    for unit, name in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")):
        if size >= unit:
            return f"{size / unit:,.1f} {name}"
    return f"{size / 1e3:,.1f} kB"


def size_text(site: Measurement) -> str:
    """`1.2e-07 relative, about one float32 rounding; 6 of 40 values, max 2 ULP, …`, or why there are no figures."""
    return "; ".join(size_parts(site))


def size_parts(site: Measurement) -> list[str]:
    """The most telling comes first."""
    if site.phase == "file":
        return ["not measured: only a hash of the file is recorded"]
    difference = site.difference
    parts = [_l2_text(site, site.l2)] if site.l2 else []
    if site.baseline_form != site.candidate_form:
        parts.append(f"{_form_text(site.baseline_form)} → {_form_text(site.candidate_form)}")
    if difference and (difference.differing or site.baseline_form != site.candidate_form):
        parts.append(_figures_text(site, difference))
        if site.sampled:
            parts.append("lower bounds")
    if parts:
        return parts
    if difference is None:
        return ["not measured: the values were not kept"]
    return [f"not measured: the {difference.total:,} values kept as a sample are equal"]


def error_text(error: float) -> str:
    """A relative error: `0.13`, `4.1e-05`."""
    return f"{error:.1e}" if 0 < error < 0.01 else f"{error:.2g}"


def _l2_text(site: Measurement, l2: L2Error) -> str:
    if math.isnan(l2.relative):
        is_counted = site.difference and site.difference.nonfinite
        return "no finite error" if is_counted else "no estimate: it holds NaN, infinite or huge values"
    if not l2.norm and l2.error:
        text = f"{l2.error:.2g} in the L2 norm, where the baseline is zero"
    else:
        text = f"{error_text(l2.relative)} relative{_roundings_text(site, l2)}"
    if l2.at_most:
        text = f"under {text}"
    if l2.source == "phase":
        tensors = "outputs" if site.phase == "forward" else _COVERED_WORDS[site.phase]
        return f"{text} (estimated for the whole phase: {tensors} that differ at {l2.tensors:,} sites)"
    return text + {"values": "", "sketch": " (estimated)", "sample": " (in a sample)"}[l2.source]


def _roundings_text(site: Measurement, l2: L2Error) -> str:
    """Against the coarser of the two dtypes."""
    dtype = max(site.baseline_form.dtype, site.candidate_form.dtype, key=lambda name: DTYPES[name].rounding)
    if not (DTYPES[dtype].rounding and 0 < l2.relative < math.inf):
        return ""
    roundings = l2.relative / DTYPES[dtype].rounding
    if roundings < 0.5:
        return f", less than one {dtype} rounding"
    if l2.at_most:
        return ""
    if roundings < 2.5:
        return f", about one {dtype} rounding"
    rounded = float(f"{roundings:.2g}")
    number = f"{rounded:,.0f}" if rounded < 1e9 else f"{rounded:.1e}"
    return f", about {number} {dtype} roundings"


def _form_text(form: Form) -> str:
    return f"{form.dtype}{list(form.shape)}"


def _figures_text(site: Measurement, difference: Difference) -> str:
    values = "sampled values" if site.sampled else "values"
    text = f"{difference.differing:,} of {difference.total:,} {values}"
    if site.max_ulp is not None:
        text += f", max {site.max_ulp:,} ULP"
        if difference.differing > 1:
            text += f", mean {difference.mean_ulp or 0:,.1f}"
    if difference.differing > difference.nonfinite:
        text += f" (absolute {difference.max_abs:.2g})"
    if difference.nonfinite:
        text += f", {difference.nonfinite:,} NaN or infinite"
    return text


def state_text(first: Divergence) -> str:
    """What was equal before the first difference, and whose it was. Empty where the records do not say."""
    if first.inner and first.arguments_equal is False:
        start = f"between {first.after} and {first.site}" if first.after else f"before {first.site}"
        return f"its input differed already, so it began in the code {start}"
    inputs = "the model's inputs" if first.phase == "forward" and not first.arguments_equal else "inputs"
    # A script may change weights after they were recorded, as when it clips them or updates a target network.
    weights = "initial weights"
    if first.step:
        weights = f"the weights after step {first.step - 1:,}" if first.weights_equal else "a new model's weights"
    states = {inputs: first.inputs_equal, weights: first.weights_equal}
    parts = []
    for equal, words in ((True, "were identical"), (False, "differed")):
        names = [name for name, state in states.items() if state is equal]
        if names:
            parts.append(f"{' and '.join(names)} {words}")
    return "; ".join(parts)


def spread_text(comparison: Comparison) -> str:
    """`3 of 10 steps differ`."""
    steps = count(comparison.steps_compared, "step")
    first = comparison.first_divergence
    if first and first.phase == "saved" and comparison.steps_differing:
        return f"{comparison.steps_differing:,} of {steps} compute or save something else"
    if not comparison.steps_differing:
        return f"the training itself is equal ({steps})"
    return f"{comparison.steps_differing:,} of {steps} {'differs' if comparison.steps_differing == 1 else 'differ'}"


def covered_text(comparison: Comparison) -> str:
    """What an answer of `identical` is about. Empty for any other."""
    covered = comparison.covered
    if comparison.verdict not in ("identical", "within_tolerance") or not covered.phases:
        return ""
    parts = list(dict.fromkeys(_COVERED_WORDS[phase] for phase in covered.phases))
    if covered.other_threads_or_processes:
        parts.append("other threads and processes")
    if covered.results:
        parts.append(first_few(covered.results, 3))
    text = ", ".join(parts)
    return f"{text}; ignored: {first_few(covered.ignored, 3)}" if covered.ignored else text


def files_text(files: Sequence[WrittenFile], most: int = 5) -> str:
    """Of the written files that differ and were not judged. Empty if there is none."""
    unjudged = [file for file in files if not file.is_result]
    if not unjudged:
        return ""
    verb = "differs" if len(unjudged) == 1 else "differ"
    return f"{count(len(unjudged), 'written file')} {verb}, not judged: {first_few(map(_file_text, unjudged), most)}"


def _file_text(file: WrittenFile) -> str:
    """Where each run has a folder of its own, the end of the path that they share."""
    if file.baseline is None:
        return f"{file.candidate} (only in the candidate)"
    if file.candidate is None:
        return f"{file.baseline} (only in the baseline)"
    if file.baseline == file.candidate:
        return file.baseline
    shared = commonprefix([file.baseline.split("/")[::-1], file.candidate.split("/")[::-1]])  # noqa: RUF071  (of lists)
    return "/".join(["…", *shared[::-1]]) if shared else f"{file.baseline} → {file.candidate}"


def no_suspect_lines(comparison: Comparison) -> Iterator[str]:
    """For a divergence that no fact accounts for."""
    yield f"no recorded fact {'that could matter ' if comparison.folded else ''}differs"
    yield from (f"the records do not show {spot}" for spot in comparison.blind_spots)
    yield "a rerun tells whether the script is nondeterministic"


def replica_text(at: Location | PublicLocation, other_rank: int) -> str:
    place = f"step {at.step}, {at.phase}, {site_label(at.site, at.path)}"
    return f"rank {at.rank} disagrees with rank {other_rank} at {place}"


def run_refs(comparison: Comparison) -> tuple[str, str]:
    """What a command on this machine calls the two runs."""
    baseline, candidate = comparison.baseline, comparison.candidate
    if baseline.name == candidate.name:
        return baseline.folder, candidate.folder
    return baseline.name, candidate.name


def rerun_commands(comparison: Comparison, refs: Sequence[str]) -> dict[str, str]:
    """Those that can say more of this pair, by name. `explain` reruns the candidate, and `verify` both runs."""
    commands: dict[str, str] = {}
    if comparison.candidate.no_rerun:
        return commands
    if comparison.explainable:
        commands["explain"] = shlex.join(["reprotrack", "explain", *refs, *selection_options(comparison.selection)])
    if comparison.verifiable and not comparison.baseline.no_rerun:
        ignored = selection_options(Selection(ignored=comparison.selection.ignored))
        commands["verify"] = shlex.join(["reprotrack", "verify", *refs, *ignored])
    return commands


def instead_of_explain(comparison: Comparison, baseline_ref: str) -> list[str]:
    """For a candidate that cannot be rerun here; otherwise empty."""
    if not comparison.first_divergence:
        return []
    if comparison.candidate.no_rerun == "prompt":
        return ["move the code into a script, and record it: reprotrack run -- python script.py"]
    if comparison.candidate.no_rerun == "cluster":
        return [
            f"submit it again with one suspect set back and --baseline {shlex.quote(baseline_ref)}",
            "or record both with as many ranks on one machine: reprotrack run -- torchrun --nproc-per-node N ...",
        ]
    return []


def selection_options(selection: Selection) -> list[str]:
    """For a next command that must judge in the same way."""
    return [*(f"--result={each}" for each in selection.results), *(f"--ignore={each}" for each in selection.ignored)]
