"""A worker's device: opening it, naming it, and whether the work fits in its memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from reprotrack.checks.soak.messages import WorkerReady
from reprotrack.checks.soak.plan import CPU, Sizes
from reprotrack.errors import ReprotrackError

# Tensors of the input's size that are alive at once: at the least, and with room for convolution workspaces and reruns.
_FEWEST_TENSORS, _AMPLE_TENSORS = 7, 14
_OUT_OF_MEMORY_WORDS = ("out of memory", "can't allocate memory", "alloc_failed", "allocation_failed")


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def open_device(index: int) -> torch.device:
    if index == CPU:
        return torch.device("cpu")
    count = gpu_count()
    if not count:
        message = "torch sees no GPU. Use -i -1 to test the CPU, or run `reprotrack doctor` to learn why."
        raise ReprotrackError(message, "no-gpu")
    if index >= count:
        raise ReprotrackError(f"there is no GPU {index}. Use -i with 0 to {count - 1}, or -1 for the CPU.", "no-gpu")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def identify(device: torch.device) -> WorkerReady:
    if device.type == "cpu":
        name = f"CPU ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"
        return WorkerReady(name, uuid=None, platform=f"{name}, torch {torch.__version__}")
    gpu = torch.cuda.get_device_properties(device)
    libraries = f"torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    platform = f"{gpu.name}, {gpu.multi_processor_count} multiprocessors, {libraries}"
    return WorkerReady(gpu.name, uuid=f"GPU-{getattr(gpu, 'uuid', '')}", platform=platform)


@contextmanager
def refusing_what_does_not_fit(sizes: Sizes, device: torch.device) -> Iterator[None]:
    """Running out of memory is bad input, not a fault of the device."""
    free = _free_bytes(device)
    # Asked first because a CPU that runs out of memory gets the process killed, with no error to catch.
    if _FEWEST_TENSORS * sizes.input_bytes + sizes.weight_bytes > free:
        raise _out_of_memory(sizes, device, free)
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or any(words in str(error).lower() for words in _OUT_OF_MEMORY_WORDS):
            raise _out_of_memory(sizes, device, free) from error
        raise


def _free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def _out_of_memory(sizes: Sizes, device: torch.device, free: int) -> ReprotrackError:
    fitting = (free - sizes.weight_bytes) // (_AMPLE_TENSORS * sizes.sample_bytes)
    batch_size = min(fitting, sizes.batch_size // 2)
    way_out = f"Try -bs {batch_size}" if batch_size > 0 else "Try -bs 1 with a smaller --size or --channels"
    message = f"batch size {sizes.batch_size} does not fit in the {free / 2**30:.1f} GiB free on {device}. {way_out}."
    return ReprotrackError(message, "out-of-memory")
