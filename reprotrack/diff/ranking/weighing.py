"""Weighs one change against the evidence: how likely it is to change bits at all, times how well it fits."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import PurePath

from reprotrack.diff.ranking.changes import Change
from reprotrack.diff.ranking.coincidence import Values, coincidence
from reprotrack.diff.ranking.contents import row_summary
from reprotrack.diff.ranking.evidence import NO_FIT, Evidence
from reprotrack.diff.ranking.reading import Reader, Reading
from reprotrack.diff.ranking.roles import roles_of, words_of
from reprotrack.facts.table import describe, is_listed_variable

_UNKNOWN_FIT = 0.45  # of a change whose role we cannot tell
_USED_PRIOR = 0.6  # whatever its name, once code with a role depends on it
_WEIGHTS_FILES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin")
_SIZES = ("batch", "bs", "dim", "width", "hidden", "len", "length", "workers", "threads", "layers", "heads")
# They are used by training code, yet seldom change a bit.
_PLUMBING = {"workers": 0.6, "pin": 0.15, "prefetch": 0.15, "persistent": 0.4, "blocking": 0.15, "cache": 0.5}
# Words in the class names of modules, or in the names of calls, that show an operation to be in use.
_OPERATIONS = {
    "conv": ("conv",),
    "rnn": ("rnn", "lstm", "gru"),
    "attention": ("attention", "transformer", "attn"),
    "norm": ("norm",),
    "compile": ("compile", "script", "optimizedmodule"),
}
# A variable that acts through another fact has done little if that fact stayed the same.
ACTS_THROUGH = {
    "env.OMP_NUM_THREADS": "threads.",
    "env.MKL_NUM_THREADS": "threads.",
    "cpu.count": "threads.",
    "env.ATEN_CPU_CAPABILITY": "cpu.capability",
    "env.LD_LIBRARY_PATH": "lib.",
    "env.TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "backend.tf32",
    "env.PYTHONPATH": "module.",
    "env.PYTHONHASHSEED": "seed.hash",
    "python.executable": "package.",
}
_OBSERVED_ROLES = {
    "observed.optimizer": {"optimizer"},
    "observed.dtype": {"dtype"},
    "observed.modules": {"model"},
    "observed.device": {"kernel", "seed"},
    "backend.default_dtype": {"dtype"},
    "backend.autocast": {"dtype", "kernel"},
    "seed.hash": {"data"},
    "seed.": {"seed"},
    "resume.generator": {"seed"},
    "resume.optimizer": {"optimizer"},
    "resume.": {"init"},
    "listing.": {"data"},
    "files.": {"data"},
    "import.order": {"kernel", "dtype"},
    "env.PYTHONHASHSEED": {"data", "init", "seed"},
}


@dataclass(frozen=True)
class Weight:
    score: float  # 0 folds the change away
    reason: str
    roles: frozenset[str] = frozenset()
    words: frozenset[str] = frozenset()
    values: tuple[Values, ...] = ()  # its own, or those of the keys or lines that changed


class Scales:
    def __init__(self, evidence: Evidence, reader: Reader, changes: list[Change]) -> None:
        self._evidence, self._reader = evidence, reader
        self._changed = [change.base_id for change in changes]

    def weigh(self, change: Change) -> Weight:
        weight = self._weigh(change)
        if weight.score and any(fact and fact.value is None for fact in change.facts):
            return replace(
                weight, score=weight.score * 0.2, reason="one run could not tell its value, so it may be equal"
            )
        return weight

    def _weigh(self, change: Change) -> Weight:
        evidence, kind = self._evidence, change.kind
        if kind.devices and evidence.devices and kind.devices.isdisjoint(evidence.devices):
            if "cuda" in kind.devices:
                return Weight(0, "it concerns CUDA, and these runs did not use it")
            weight = self._by_table(change)  # a GPU run still prepares data and weights on the CPU
            return replace(weight, score=weight.score * (1 if evidence.first.phase in ("init", "input") else 0.1))
        if change.since > evidence.first.step + 1:  # a setting made in mid-step is seen in the next one
            return Weight(0, f"it differs only from step {change.since} on")
        if evidence.restarted and _comes_with_a_restart(change):
            return Weight(0, "it comes with a restart from a checkpoint")
        read = any(fact and fact.detail.get("read_by") == "script" for fact in change.facts)
        if change.family in ("arg", "config"):
            key = tuple(change.name.lstrip("-").replace("-", "_").split("."))
            return self._option(change.name, kind.prior, kind.harmless, self._reader.of_key(key), change.values)
        if change.family == "env" and read and not is_listed_variable(change.name):
            reading = self._reader.of_key((change.name,), option=False)
            return self._option(change.name, kind.prior, kind.harmless, reading, change.values)
        if change.family == "env" and read and (reading := self._reader.of_key((change.name,))).roles:
            own = self._option(change.name, kind.prior, kind.harmless, reading, change.values)
            return max(own, self._by_table(change), key=lambda weight: weight.score)
        if change.family == "file":
            return self._file(change)
        if change.family == "code":
            return self._code(change, self._reader.of_code(change))
        if change.family == "module" or change.base_id == "launcher.script":
            return self._code(change, self._reader.of_sources(*change.values))
        return self._by_table(change)

    def _fit(self, roles: frozenset[str]) -> tuple[float, str | None]:
        """The best role counts most; the others keep a change that touches everything from always winning."""
        fits = {role: self._evidence.fit.get(role, NO_FIT) for role in sorted(roles)}
        if not fits:
            return _UNKNOWN_FIT, None
        best = max(fits, key=fits.__getitem__)
        return 0.85 * fits[best] + 0.15 * sum(fits.values()) / len(fits), best

    def _verdict(self, fit: float, role: str | None) -> str:
        symptom = self._evidence.symptom(role)
        if fit > _UNKNOWN_FIT:
            return symptom
        # Anything can be watched, so a watched value speaks against no role.
        return "" if role is None or self._evidence.first.phase == "watch" else f"a weak fit: {symptom}"

    def _option(self, name: str, prior: float, harmless: bool, reading: Reading, values: Values) -> Weight:
        named, words = roles_of([name]), words_of([name])
        is_size = not words.isdisjoint(_SIZES)
        match = coincidence(values, self._evidence, may_be_step=not is_size and "seed" not in named)
        if not (match and match[0] == 1):
            if reading.use == "idle" and (reading.certain or not named):
                return Weight(0, reading.remark)
            if harmless and not reading.roles:
                return Weight(0, "it labels the run or its outputs")
        by_name, by_use = self._fit(named), self._fit(reading.roles)
        if named and reading.roles:
            fit, role = 0.7 * max(by_name[0], by_use[0]) + 0.3 * min(by_name[0], by_use[0]), max(by_name, by_use)[1]
        else:
            fit, role = by_name if named else by_use
        if reading.roles:
            prior = max(prior, _USED_PRIOR * (0.6 if prior < 0.2 else 1))
        prior *= {"used": 1, "unseen": 0.8 if named else 0.5, "idle": 0.3}[reading.use]
        prior *= min((_PLUMBING.get(word, 1) for word in words), default=1)
        if "validation" in named and self._evidence.before_validation:
            return Weight(prior * NO_FIT, "it seems to concern validation, and the runs part before any", named, words)
        if "validation" in named and is_size and not self._evidence.first.no_grad:
            return Weight(prior * 0.2, "it seems to size validation, and training differs first", named, words)
        if reading.switches and self._evidence.late:
            fit = max(fit, 0.55)  # a condition can hold for the first time at any step
        if match and match[0] <= 0.5 and fit < 0.25:
            match = None  # small numbers meet by chance
        bonus = match[0] * min(1, 2 * prior) if match else 0
        reason = _joined(match[1] if match else self._verdict(fit, role), reading.remark) or "nothing rules it out"
        return Weight(prior * fit + bonus, reason, named | reading.roles, words | reading.words, (values,))

    def _file(self, change: Change) -> Weight:
        whole = self._reader.of_file(change.name)
        if whole.use == "idle" and whole.certain:
            return Weight(0, f"its content is {whole.remark}")
        if change.tables and not change.keys and list(change.tables[0]) == list(change.tables[1]):
            if change.texts and change.texts[0] != change.texts[1]:
                return Weight(0, "only comments or layout changed")
        elif change.keys:
            return self._keys(change)
        path = PurePath(change.name)
        own = (
            {"init"} if path.suffix.lower() in _WEIGHTS_FILES else {"data"} if change.kind.category == "data" else set()
        )
        roles = frozenset(own) | whole.roles
        fit, role = self._fit(roles)
        rows = row_summary(*change.texts) if change.texts else "only one run read it" * change.one_sided
        prior = change.kind.prior * (0.3 if whole.use == "idle" else 1)
        reason = _joined(self._verdict(fit, role), rows) or "the script read it"
        return Weight(prior * fit, reason, roles, words_of([path.stem]) | whole.words)

    def _keys(self, change: Change) -> Weight:
        weights = []
        for key, *values in change.keys[:200]:
            name = ".".join(key)
            kind, path = describe(f"config.{name}"), tuple(part for part in key if not part.isdigit()) or key
            weight = self._option(name, kind.prior, kind.harmless, self._reader.of_key(path), (values[0], values[1]))
            weights.append(replace(weight, reason=f"{name}: {weight.reason}"))
        live = [weight for weight in weights if weight.score]
        if not live and len(weights) < len(change.keys):
            return Weight(change.kind.prior * _UNKNOWN_FIT, "too many keys changed to weigh each")
        return replace(
            max(weights, key=lambda weight: weight.score),
            roles=frozenset().union(*(weight.roles for weight in live)),
            words=frozenset().union(*(weight.words for weight in live)),
            values=tuple(values for weight in live for values in weight.values),
        )

    def _code(self, change: Change, reading: Reading) -> Weight:
        if reading.use == "idle" and reading.certain:
            return Weight(0, reading.remark)
        roles = reading.roles - {"import"} | ({"kernel", "dtype", "seed"} if "import" in reading.roles else set())
        fit, role = self._fit(roles)
        fit = max(fit, 0.3 if reading.use == "used" else 0)  # code can do anything
        prior = change.kind.prior * (0.1 if reading.use == "idle" else 1.2 if reading.use == "used" else 1)
        match = max(filter(None, (coincidence(values, self._evidence) for values in reading.values)), default=None)
        about = change.kind.about if change.family != "code" else ""
        reason = (
            _joined(about, match[1] if match else self._verdict(fit, role), reading.remark) or "it is code that ran"
        )
        words = reading.words | words_of([PurePath(change.name).stem, "import" * ("import" in reading.roles)])
        return Weight(prior * fit + (match[0] * prior if match else 0), reason, roles, words, reading.values)

    def _by_table(self, change: Change) -> Weight:
        evidence, kind, name = self._evidence, change.kind, change.base_id
        if kind.harmless:
            return Weight(0, kind.about)
        known = next((roles for prefix, roles in _OBSERVED_ROLES.items() if name.startswith(prefix)), None)
        roles = frozenset(known or ({"kernel"} if kind.kernel else ()))
        fit, role = self._fit(roles)
        remark = self._verdict(fit, role)
        if kind.phases and not known:
            fit = max(fit, 0.6) if evidence.first.phase in kind.phases else fit * 0.25
        if change.since and change.since >= evidence.first.step:
            fit, remark = 1.5, f"it changed at step {change.since}"
        elif name == "backend.flush_denormal" and evidence.subnormal:
            fit, remark = 1.5, "only subnormal values differ"
        elif doubt := self._doubt(change):
            fit, remark = fit * doubt[0], doubt[1]
        elif name == "env.PYTHONHASHSEED" and self._reader.calls:
            fit, remark = max(fit, 0.5) * 2, _joined(remark, "the script uses sets or hashes")
        return Weight(kind.prior * fit, _joined(kind.about, remark), roles, words_of([name]), (change.values,))

    def _doubt(self, change: Change) -> tuple[float, str] | None:
        """A reason to think that a fact did not act here, and what remains of its weight."""
        name, evidence, calls = change.base_id, self._evidence, self._reader.calls
        if name in ("env.PYTHONHASHSEED", "seed.hash"):
            return (
                (0.3, "the script itself uses no set")
                if calls and calls.isdisjoint(("set", "frozenset", "hash"))
                else None
            )
        through = ACTS_THROUGH.get(name)
        observed = through and any(fact.startswith(through) for fact in change.records[1].facts)
        if through and observed and not any(changed.startswith(through) for changed in self._changed):
            return 0.2, f"but no {through.rstrip('.')} fact changed with it"
        if change.kind.operations and not any(self._may_use(operation, change) for operation in change.kind.operations):
            return 0.15, "the model does not seem to use that"
        # torch splits a reduction among threads only past 32,768 elements, though backward kernels split by batch.
        if "thread" in name.lower() and evidence.largest < 4_096 and evidence.first.phase != "gradient":
            return 0.5, "these tensors may be too small to be split"
        return None

    def _may_use(self, operation: str, change: Change) -> bool:
        if operation == "collective":
            return any(len(record.traces) > 1 for record in change.records)
        facts = [record.facts.get("observed.modules") for record in change.records]
        if operation not in _OPERATIONS or not all(facts):
            return True
        names = " ".join([*(fact.value or "" for fact in facts if fact), *(self._reader.calls or ())]).lower()
        return any(word in names for word in _OPERATIONS[operation])


def _comes_with_a_restart(change: Change) -> bool:
    """Whether a faithful restart has this difference too."""
    (old, new), name = change.values, change.base_id
    if change.family == "resume":
        return new == "restored"
    if change.family == "package" or (change.family == "file" and change.name.lower().endswith(_WEIGHTS_FILES)):
        return old is None  # the checkpoint, and what loading it imports
    if name == "import.order":
        return change.kind.echo
    return name.startswith("observed.optimizer.") and name.endswith(".lr")  # read at another step of the schedule


def _joined(*parts: str) -> str:
    return "; ".join(filter(None, parts))
