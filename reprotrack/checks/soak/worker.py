"""The functions that the supervisor runs in processes of their own.

The supervisor imports this module too, so what loads torch is imported only inside them.
"""

from __future__ import annotations

from reprotrack.checks.soak.kept_fault import KeptFault
from reprotrack.checks.soak.messages import GpuCount, WorkerNote, WorkerRefusal, WorkerTask
from reprotrack.errors import ReprotrackError, swallowed
from reprotrack.launch.isolated_main import Channel


def soak_device(channel: Channel, *, task: WorkerTask) -> None:
    from reprotrack.checks.soak.device import identify, open_device, refusing_what_does_not_fit
    from reprotrack.checks.soak.stress import StressTest
    from reprotrack.checks.soak.workload import Workload, make_deterministic

    make_deterministic()
    try:
        device = open_device(task.device)
        with refusing_what_does_not_fit(task.plan.sizes, device):
            work = Workload(task.plan.sizes, device)
            work.queue.submit([work.input]).result()  # builds the digest kernel before the clock starts
            channel.send(identify(device))
            for note in work.queue.notes:
                channel.send(WorkerNote(note.text))
            StressTest(channel, task, work).run()
    except ReprotrackError as error:
        swallowed(error)
        channel.send(WorkerRefusal(error.message, error.slug))


def keep_round(channel: Channel, *, task: WorkerTask, fault: KeptFault) -> None:
    """Keeps a round on which devices disagreed. Its worker had moved on by the time that was known."""
    from reprotrack.checks.soak.device import open_device
    from reprotrack.checks.soak.stress import StressTest
    from reprotrack.checks.soak.workload import Workload, make_deterministic

    make_deterministic()
    test = StressTest(channel, task, Workload(task.plan.sizes, open_device(task.device)))
    test.prepare(fault.round)
    test.keep(fault)


def count_gpus(channel: Channel) -> None:
    from reprotrack.checks.soak.device import gpu_count

    channel.send(GpuCount(gpu_count()))
