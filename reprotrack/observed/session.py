"""Recording from inside the process: one Hydra job, or one `record()` block."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from reprotrack.observed import claims, observer
from reprotrack.observed.messages import describe, not_recording, say
from reprotrack.observed.observer import Observer
from reprotrack.observed.plan import Plan
from reprotrack.observed.run_folder import begin_run, end_run, locate
from reprotrack.schema.run import Entry, RunInfo, Status

_RANKS_WAIT = 30
_ordinals = count()


def own_command() -> list[str]:
    """The command that runs this process again; none for a notebook or a prompt."""
    if "ipykernel" in sys.modules or hasattr(sys, "ps1") or sys.argv[0] in ("", "-"):
        return []
    return [sys.executable, *sys.orig_argv[1:]]


def _torchrun_agent() -> tuple[list[str], float] | None:
    """The command and start time of the `torchrun` that this process is a rank of."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    try:
        agent = Path(f"/proc/{os.getppid()}")
        return os.fsdecode((agent / "cmdline").read_bytes()).split("\0")[:-1], agent.stat().st_ctime
    except OSError:
        return None


def _outcome(error: BaseException | None) -> tuple[Status, int, str | None]:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "finished", 0, None
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", 130, None
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return "failed", error.code, None
    return "failed", 1, describe(error)


class Session:
    """Raises ReprotrackError for a folder in use. Any other obstacle is told loudly, and the script goes on.

    `info` is set only if this session owns a run. It does not where it adds to a launch's record, to an enclosing
    session's, or to that of the job's first rank.
    """

    def __init__(self, plan: Plan, entry: Entry, command: Sequence[str], cwd: str) -> None:
        self.folder: Path | None = None
        self.info: RunInfo | None = None
        self._observer: Observer | None = None
        self._pid = os.getpid()
        outer = observer.current
        if outer is None:
            try:
                self._begin(plan, entry, command, cwd)
            except OSError as error:
                not_recording(f"cannot write the run folder: {describe(error)}")
        elif outer.witness:
            self.folder = outer.folder
            if plan.out or plan.baseline:
                say(f"already recording into {outer.folder}, so `out` and `baseline` are not used [already-recording]")
        elif outer.launched and outer.plan.only_block == (next(_ordinals) if entry == "record" else 0):
            self.folder, self._observer = outer.folder, outer
            outer.watch(from_start=False)

    def _begin(self, plan: Plan, entry: Entry, command: Sequence[str], cwd: str) -> None:
        ordinal, shared = next(_ordinals), None
        if agent := _torchrun_agent():
            command = agent[0]
            names = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
            identity = (os.getppid(), agent[1], ordinal, *map(os.environ.get, names))
            shared = xxh3_128_hexdigest(repr(identity).encode()), agent[1]
        inherited = os.environ.get(observer.SESSION)
        if os.environ.get("LOCAL_RANK", "0") != "0" and (shared or inherited):
            self.folder = locate(plan, cwd, *shared) if shared else Path(inherited or "")
        else:
            block = ordinal if entry == "record" else 0
            self.folder, self.info = begin_run(plan, entry, command, cwd, ordinal=block, shared=shared)
            os.environ[observer.SESSION] = str(self.folder)
        self._observer = Observer(str(self.folder), plan)
        self._observer.watch(from_start=False)

    def end(self, error: BaseException | None) -> bool:
        """False if there was nothing to end, as in a forked child that leaves the block."""
        own, self._observer = self._observer, None
        if own is None or os.getpid() != self._pid:
            return False
        status, code, problem = _outcome(error)
        if own.launched:
            if problem:
                say(problem)  # the rerun ends here, before Python or Hydra could print it
            own.exit(code)
        own.release()
        if self.info and self.folder:
            os.environ.pop(observer.SESSION, None)
            try:
                claims.wait_for_ranks(self.folder, _RANKS_WAIT if status == "finished" else 1)
                self.info = end_run(self.folder, self.info, status, code, problem)
            except OSError as failure:
                not_recording(f"the record in {self.folder} could not be finished: {describe(failure)}")
        return True
