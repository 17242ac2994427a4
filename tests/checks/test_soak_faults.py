"""Faults are planted under the worker, in this process."""

import math
import os
import sys
import types

import pytest
import torch

from reprotrack.checks.soak.kept_fault import read_fault
from reprotrack.checks.soak.messages import RoundDigests, WorkerTask
from reprotrack.checks.soak.peers import PeerMismatch, Peers
from reprotrack.checks.soak.plan import CPU, BitFlip, Sizes, SoakPlan, first_differing_site
from reprotrack.checks.soak.sensors import Sensors
from reprotrack.checks.soak.stress import StressTest
from reprotrack.checks.soak.workload import Workload
from reprotrack.results.soak import Fault, SoakedDevice

SIZES = Sizes(batch_size=1, blocks=3, channels=4, size=6)


@pytest.fixture
def work():
    with torch.no_grad():
        yield Workload(SIZES, torch.device("cpu"))


def soak(work, trips=6):
    """Every message that the worker sent."""
    sent = []
    channel = types.SimpleNamespace(send=sent.append, asked_to_stop=lambda: False)
    StressTest(channel, WorkerTask(SoakPlan(sizes=SIZES, trips=trips), CPU, "kept", os.getpid()), work).run()
    return sent


def fault_with(work, spoil):
    """`spoil(trip, tensor)` may change block 1's result on the way forward."""
    trips = iter(range(100))

    def hook(module, inputs, halves):
        spoil(next(trips), halves[1])

    work.stack.blocks[1].register_forward_hook(hook)
    fault = [message for message in soak(work) if isinstance(message, Fault)][-1]
    return fault.kind, fault.trip, fault.direction, fault.block, fault.lasting


def flip(tensor, element=0):
    tensor.view(-1).view(torch.int32)[element] ^= 1


def test_the_lowest_bit_is_caught_at_every_site_although_the_tolerance_holds(work):
    work.draw(0, 0)
    clean = work.trip()
    assert work.trip(clean) is clean
    for site in range(1, len(SIZES.sites)):
        flipped = work.trip(clean, BitFlip(0, site, 77))
        assert first_differing_site(clean.digests, flipped.digests) == site
        assert flipped.within_tolerance


def test_every_round_has_new_weights_and_input(work):
    sent = soak(work, trips=102)
    rounds = [message.digests for message in sent if isinstance(message, RoundDigests)]
    assert len({digest for digests in rounds for digest in digests[:4]}) == 3 * 4
    assert sent[-1].trips == 102


@pytest.mark.parametrize("when", [0, 3])
def test_reruns_tell_which_trip_had_the_passing_fault(work, when):
    assert fault_with(work, lambda trip, x: trip == when and flip(x)) == ("mismatch", when, "forward", 1, False)


def test_a_fault_that_recurs_is_lasting(work):
    assert fault_with(work, lambda trip, x: trip >= 2 and flip(x, trip)) == ("mismatch", 2, "forward", 1, True)


def test_a_fault_that_sets_in_and_stays_is_lasting(work):
    assert fault_with(work, lambda trip, x: trip >= 2 and flip(x)) == ("mismatch", 2, "forward", 1, True)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("lasting", [True, False])
def test_nan_and_infinity_fail_and_name_the_block(work, value, lasting):
    def spoil(trip, x):
        if lasting or trip == 0:
            x[0, 0, 0, 0] = value

    assert fault_with(work, spoil) == ("nonfinite", 0, "forward", 1, lasting)


def test_a_steady_large_error_fails_the_tolerance(work):
    assert fault_with(work, lambda trip, x: x.add_(0.01)) == ("tolerance", 0, None, None, True)


def test_the_kept_tensors_give_the_healthy_bits_again(work, tmp_path):
    fault_with(work, lambda trip, x: trip == 1 and flip(x))
    kept, fresh = read_fault(tmp_path / "kept"), Workload(SIZES, torch.device("cpu"))
    fresh.load("kept/tensors.safetensors")
    assert fresh.trip().digests == kept.healthy != kept.faulty


def test_a_majority_names_the_odd_device():
    peers = Peers(3)
    good, bad = (1, 2, 3), (1, 9, 9)
    assert [peers.add(worker, 0, good) for worker in range(3)] == [None] * 3
    found = [peers.add(worker, 1, digests) for worker, digests in enumerate([good, bad, good])]
    assert found == [None, None, PeerMismatch(round=1, suspects=(1,), site=1, faulty=bad, healthy=good)]
    assert peers.rounds_compared == 2


def test_two_devices_that_disagree_are_both_suspects():
    peers = Peers(2)
    peers.add(0, 0, (1, 2, 3))
    assert peers.add(1, 0, (1, 2, 9)) == PeerMismatch(round=0, suspects=(0, 1), site=2, faulty=(), healthy=())


def test_a_device_that_falls_ever_further_behind_is_still_compared(monkeypatch):
    monkeypatch.setattr("reprotrack.checks.soak.peers._ROUNDS_KEPT", 10)
    peers = Peers(2)
    compared = []
    for turn in range(200):
        for worker, pace in enumerate((5, 4)):
            for round_number in range(pace * turn, pace * (turn + 1)):
                peers.add(worker, round_number, (1,))
        compared.append(peers.rounds_compared)
    assert compared[-1] > compared[100]


def test_ecc_counts_are_since_the_start_and_a_missing_sensor_has_a_reason(monkeypatch):
    import pynvml

    def unsupported(gpu, clock):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    temperatures, errors = iter([80, 60]), iter([5, 1, 7, 1])
    nvml = types.SimpleNamespace(**vars(pynvml))
    nvml.nvmlInit, nvml.nvmlDeviceGetHandleByUUID = lambda: None, lambda uuid: uuid
    nvml.nvmlDeviceGetTemperature = lambda gpu, sensor: next(temperatures)
    nvml.nvmlDeviceGetTotalEccErrors = lambda gpu, kind, counter: next(errors)
    nvml.nvmlDeviceGetClockInfo = unsupported
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    sensors = Sensors("GPU-1")
    assert sensors.read_into(sensors.read_into(SoakedDevice("cuda:0"))) == SoakedDevice(
        "cuda:0",
        temperature=60,
        max_temperature=80,
        ecc_corrected=2,
        ecc_uncorrected=0,
        sensors_unknown="clock: Not Supported; memory clock: Not Supported",
    )
