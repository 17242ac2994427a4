"""The uploader process: follows one run folder, compares the run with its baseline, and mirrors it to MLflow.

A worker thread talks to the store. The main thread only watches, so that a store that hangs cannot hold up the user.
"""

from __future__ import annotations

import json
import os
import signal
import threading
import time
from pathlib import Path

from reprotrack.errors import ReprotrackError, swallowing
from reprotrack.facts.redact import redact_text
from reprotrack.observed.background_upload import push_command
from reprotrack.observed.run_folder import remember
from reprotrack.publish.live_comparison import Judge
from reprotrack.publish.mirror import Mirror, last_change
from reprotrack.publish.push import unfinished_uploads, upload_lock
from reprotrack.publish.script_runs import Handover, ScriptRun, script_run, uses_mlflow
from reprotrack.publish.target import Target, attach, reopen
from reprotrack.schema.record import read_info
from reprotrack.schema.run import read_run
from reprotrack.schema.trace_format import trace_keys
from reprotrack.store import keys, location
from reprotrack.store.links import link_lines
from reprotrack.store.patience import Patience, too_slow
from reprotrack.store.receipt import Receipt, write_receipt
from reprotrack.store.tracking import Store, connect, warm_up

_NICENESS = 5
_FOLLOW_SECONDS = 1.0
_GRACE_SECONDS = 20.0  # how long a script that imported MLflow may train without a run before we make one
_LINGER_SECONDS = 10.0  # how long the upload goes on once nobody waits for it
_QUIET_SECONDS = 2.0
_LAST_ATTEMPTS = 3


def main(folder: str, mode: str) -> None:
    channel = _Channel()
    with swallowing(OSError, AttributeError):
        os.nice(_NICENESS)
    try:
        uploader = _Uploader(Path(folder), channel, mlflow=mode == "upload")
        try:
            uploader.supervise()
        finally:
            uploader.handover.close()
    except Exception as error:
        channel.send("line", _failure(Path(folder), error))
    channel.send("release")
    os._exit(0)  # the worker may be stuck in a request


class _Channel:
    """Lines of JSON to `Upload`, which may be gone."""

    def __init__(self) -> None:
        self._pipe = os.dup(1)
        os.dup2(2, 1)
        self._lock = threading.Lock()

    def send(self, kind: str, text: str = "") -> None:
        with self._lock, swallowing(OSError):
            data = memoryview(b"\n%s\n" % json.dumps([kind, text]).encode())
            while data:
                data = data[os.write(self._pipe, data) :]


def _failure(folder: Path, error: Exception) -> str:
    problem = getattr(error, "message", None) or redact_text(f"{type(error).__name__}: {error}.")
    return (
        f"warning: the run is NOT UPLOADED: {problem} [upload-failed]\n"
        f"The record is safe. Upload it with: {push_command(folder)}"
    )


class _Uploader:
    def __init__(self, folder: Path, channel: _Channel, *, mlflow: bool) -> None:
        self._folder, self._channel, self._mlflow = folder, channel, mlflow
        self._info = read_run(folder)
        self.handover = Handover(folder)
        with swallowing(OSError):
            os.chdir(self._info.cwd)  # relative URIs, REFs and REPROTRACK_HOME mean what they meant to the user
        self._uri = location.tracking_uri()
        self._patience = Patience()
        self._judge = Judge(folder, self._info, lambda line: channel.send("warn", line))
        self._asked, self._ended, self._done = threading.Event(), threading.Event(), threading.Event()
        self._terminated: float | None = None
        self._error: Exception | None = None
        self._target: Target | None = None
        self._own_run: tuple[str, str] | None = None  # its store and id
        self._tried = False

    # The main thread.

    def supervise(self) -> None:
        remember(self._folder, self._info)
        if self._mlflow:
            write_receipt(self._folder, Receipt(location.public_uri(self._uri)))
        elif not self._info.baseline:
            return
        # A scheduler signals all of a job's processes. The run's last words are worth a few seconds.
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", self._terminated or time.monotonic()))
        threading.Thread(target=self._await_request, daemon=True).start()
        threading.Thread(target=self._work, daemon=True).start()
        self._await_end()
        self._patience.renew()
        self._ended.set()
        while not self._done.wait(0.05) and not self._patience.spent and not self._is_overdue():
            self._channel.send("beat")
        if not self._done.is_set():
            self._error = too_slow(self._uri)
            threading.Thread(target=self._end_run, daemon=True).start()
        self._report()
        self._done.wait(_LINGER_SECONDS)

    def _await_request(self) -> None:
        with swallowing(OSError):
            if os.read(0, 1):
                self._asked.set()

    def _await_end(self) -> None:
        while not self._asked.wait(0.25) and not self._is_overdue():
            self.handover.receive()
            if not self._folder.exists():
                raise FileNotFoundError(self._folder)
            with swallowing(ReprotrackError, OSError):
                if read_run(self._folder).status != "running":
                    return
                # A killed launcher's training can outlive it.
                is_gone = read_info(self._folder).status != "running"
                if is_gone and abs(time.time() - last_change(self._folder)) > _QUIET_SECONDS:
                    return

    def _is_overdue(self) -> bool:
        return self._terminated is not None and time.monotonic() > self._terminated + _LINGER_SECONDS

    def _end_run(self) -> None:
        """Ahead of the rest of the upload, which may never arrive."""
        with swallowing(Exception):
            if self._target:
                info = self._judge.record().info
                self._target.end(info, info.ended)

    def _report(self) -> None:
        lines = self._judge.lines()
        if self._mlflow and self._error:
            lines.append(_failure(self._folder, self._error))
        elif self._mlflow:
            baseline = self._judge.baseline
            lines += link_lines(self._folder, baseline.folder if baseline else None)
        self.handover.close()  # before the user goes on, who may copy the folder at once
        for line in "\n".join(lines).splitlines():
            self._channel.send("line", line)
        self._channel.send("release")

    # The worker thread.

    def _work(self) -> None:
        try:
            self._judge.look_up(self._uri, self._patience)
            if self._mlflow:
                with upload_lock(self._folder, _LINGER_SECONDS):
                    self._upload_with_retries()
            else:
                self._ended.wait()
                self._judge.compare(self._uri, self._patience)
        except Exception as error:
            self._error = error
        self._done.set()

    def _upload_with_retries(self) -> None:
        with swallowing(Exception):  # whatever fails here fails again below, if this is the store that gets the run
            warm_up(self._uri, self._patience)
        pause, attempts_left, has_warned = 1.0, _LAST_ATTEMPTS, False
        while True:
            try:
                if self._upload():
                    return
            except ReprotrackError as error:
                if self._ended.is_set():
                    attempts_left -= 1
                    if not attempts_left:
                        raise
                    time.sleep(0.1)
                elif not self._ended.wait(pause):
                    pause = min(2 * pause, 30)
                    if not has_warned:
                        has_warned = True
                        self._channel.send("warn", f"warning: {error} Recording goes on, and the upload is retried.")

    def _upload(self) -> bool:
        """False if it has to start over, because the script has started a run of its own."""
        script = self._await_destination()
        if script:
            self._remove_own_run()
            self._uri = self.handover.adopt(script)
        with connect(self._uri, patience=self._patience) as store:
            new, self._tried = not self._tried, True
            self._target = attach(store, self._folder, self._info, script.run_id if script else None, new=new)
            if self._target.own:
                self._own_run = self._uri, self._target.run_id
            mirror = Mirror(self._target, self._info, new=new)
            while True:
                final, began = self._ended.is_set(), time.process_time()
                if not script and script_run(self._folder, final=final):
                    return False
                if final:
                    break
                mirror.follow(self._judge.baseline, files=bool(script) or not uses_mlflow(self._folder))
                self._ended.wait(_FOLLOW_SECONDS + time.process_time() - began)
            comparison = self._judge.compare(self._uri, self._patience)
            mirror.complete(self._judge.record(), self._judge.baseline, comparison)
            _end_abandoned_runs(store)
        return True

    def _await_destination(self) -> ScriptRun | None:
        """Before the first tensor it is too early to tell which run, or even which store, the script will use."""
        began = time.monotonic()
        while True:
            final, is_training = self._ended.is_set(), bool(trace_keys(self._folder))
            script = script_run(self._folder, final=final) if final or is_training else None
            if script or final or self._tried:
                return script
            if not is_training:
                began = time.monotonic()
            elif not uses_mlflow(self._folder) or time.monotonic() > began + _GRACE_SECONDS:
                return None
            self._ended.wait(0.2)

    def _remove_own_run(self) -> None:
        if self._own_run:
            uri, run_id = self._own_run
            self._own_run = self._target = None
            with swallowing(ReprotrackError), connect(uri, patience=self._patience) as store:
                store.end_run(run_id, "KILLED")
                store.delete_run(run_id)


def _end_abandoned_runs(store: Store) -> None:
    """Ends the runs from this working folder that were killed together with their uploader."""
    folders = [run.folder for run in unfinished_uploads() if run.folder and run.run_id and run.status == "killed"]
    for folder in folders[-5:]:
        with swallowing(ReprotrackError, OSError), upload_lock(folder, 0):
            info = read_info(folder)
            if target := reopen(store, folder, info):
                target.set_tags({keys.STATUS: info.status})
                target.end(info, info.ended or last_change(folder))
