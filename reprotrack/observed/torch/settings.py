"""torch's global settings that change numerics, each getter beside its setter. Imports neither torch nor much else."""

from __future__ import annotations

from functools import partial

FORWARDS_CALLS = True  # see origins.py

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

MOST_CHANGES = 100
SLOW_INTERVAL = 64
# Slow to read or of no effect on that device, so a change in them is noticed up to SLOW_INTERVAL steps late.
_SELDOM = ("backend.cublas.library", "backend.linalg_library", "backend.opt_einsum", "backend.deterministic_fill")
_SELDOM_ON = {
    "cpu": (
        *("backend.tf32.", "backend.cudnn.", "backend.cublas.", "backend.autocast.cuda", "backend.sdp.cudnn"),
        *("backend.sdp.mem_efficient", "backend.mkldnn.rnn_precision"),
    ),
    "cuda": ("backend.mkldnn.", "backend.nnpack"),
}
_SMALLEST = 5e-324
_TWO = 2.0


class Setting:
    def __init__(
        self,
        getter: Callable[[Any], Callable[[], Any]],
        setter: Callable[[Any, str], object] | None,
        show: Callable[[Any], str] = str,
    ) -> None:
        self.getter = getter  # given torch, the cheapest call that reads it
        self.setter = setter  # given torch and a fact's value
        self.show = show


def _flag(get: str, set_: str) -> Setting:
    return Setting(lambda torch: getattr(torch._C, get), lambda torch, text: getattr(torch._C, set_)(text == "True"))


def _plain_flag(name: str) -> Setting:
    return _flag(f"_get_{name}", f"_set_{name}")


def _precision(backend: str, operation: str) -> Callable[[Any], Callable[[], Any]]:
    return lambda torch: partial(torch._C._get_fp32_precision_getter, backend, operation)


def _tf32(operation: str) -> Setting:
    """Read through fp32_precision where torch has it, since allow_tf32 raises once a script has used that."""
    library = "cublas" if operation == "matmul" else "cudnn"

    def getter(torch: Any) -> Callable[[], Any]:
        if hasattr(torch._C, "_get_fp32_precision_getter"):
            return _precision("cuda", operation)(torch)
        return getattr(torch._C, f"_get_{library}_allow_tf32")

    def setter(torch: Any, text: str) -> None:
        # The old setter keeps the old and the new flags in step, which cuBLAS demands. For cuDNN it sets two at once.
        other = {"conv": "rnn", "rnn": "conv"}.get(operation)
        keep = other and hasattr(torch._C, "_get_fp32_precision_getter") and _precision("cuda", other)(torch)()
        getattr(torch._C, f"_set_{library}_allow_tf32")(text == "True")
        if keep and (keep == "tf32") != (text == "True"):
            torch._C._set_fp32_precision_setter("cuda", other, "tf32" if keep == "tf32" else "ieee")
        if text != "True" and getter(torch)() == "tf32":  # inherited from torch.backends.fp32_precision
            torch._C._set_fp32_precision_setter("cuda", operation, "ieee")

    return Setting(getter, setter, lambda value: str(value in (True, "tf32")))


def _mkldnn_precision(operation: str) -> Setting:
    return Setting(
        _precision("mkldnn", operation),
        lambda torch, text: torch._C._set_fp32_precision_setter("mkldnn", operation, text),
        lambda value: "ieee" if value == "none" else value,
    )


def _reduction(dtype: str) -> Setting:
    name = f"cublas_allow_{dtype}_reduced_precision_reduction"

    def show(value: Any) -> str:
        allowed, split = value if isinstance(value, tuple) else (value, True)
        return str(allowed) if split else f"{allowed}, no split-K"

    def setter(torch: Any, text: str) -> None:
        value = (text.startswith("True"), False) if "split" in text else text == "True"
        setattr(torch.backends.cuda.matmul, name.removeprefix("cublas_"), value)

    return Setting(lambda torch: getattr(torch._C, f"_get_{name}"), setter, show)


def _autocast(device: str) -> Setting:
    def getter(torch: Any) -> Callable[[], Any]:
        # The first call takes no argument, and so a tenth of the time.
        anywhere, enabled, dtype = (
            torch._C._is_any_autocast_enabled,
            torch.is_autocast_enabled,
            torch.get_autocast_dtype,
        )
        return lambda: anywhere() and enabled(device) and dtype(device)

    return Setting(getter, None, lambda dtype: _dtype_name(dtype) if dtype else "off")


def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _flushes_denormals() -> bool:
    """There is no getter, but the flag is the processor's own, so Python's arithmetic obeys it too."""
    return _SMALLEST * _TWO == 0


def _set_deterministic(torch: Any, text: str) -> None:
    torch._C._set_deterministic_algorithms(text != "False", warn_only=text == "warn only")


def _deterministic(torch: Any) -> Callable[[], Any]:
    enabled, warn_only = torch._C._get_deterministic_algorithms, torch._C._get_deterministic_algorithms_warn_only
    return lambda: enabled() and ("warn only" if warn_only() else True)


def _library(kind: str, choices: str) -> Setting:
    return Setting(
        lambda torch: getattr(torch._C, f"_get_{kind}_preferred_backend"),
        lambda torch, text: getattr(torch._C, f"_set_{kind}_preferred_backend")(
            getattr(getattr(torch._C, choices), text)
        ),
        lambda backend: backend.name,
    )


SETTINGS: dict[str, Setting] = {
    "threads.torch": Setting(lambda torch: torch.get_num_threads, lambda torch, n: torch.set_num_threads(int(n))),
    "backend.default_dtype": Setting(
        lambda torch: torch.get_default_dtype,
        lambda torch, name: torch._C._set_default_dtype(getattr(torch, name)),
        _dtype_name,
    ),
    "backend.autocast.cpu": _autocast("cpu"),
    "backend.autocast.cuda": _autocast("cuda"),
    "backend.flush_denormal": Setting(
        lambda _: _flushes_denormals, lambda torch, text: torch.set_flush_denormal(text == "True")
    ),
    "backend.deterministic_algorithms": Setting(_deterministic, _set_deterministic),
    "backend.deterministic_fill_memory": _plain_flag("deterministic_fill_uninitialized_memory"),
    "backend.tf32.matmul": _tf32("matmul"),
    "backend.tf32.conv": _tf32("conv"),
    "backend.tf32.rnn": _tf32("rnn"),
    "backend.cudnn.enabled": _plain_flag("cudnn_enabled"),
    "backend.cudnn.benchmark": _plain_flag("cudnn_benchmark"),
    "backend.cudnn.deterministic": _plain_flag("cudnn_deterministic"),
    "backend.cublas.fp16_reduced_precision_reduction": _reduction("fp16"),
    "backend.cublas.bf16_reduced_precision_reduction": _reduction("bf16"),
    "backend.cublas.fp16_accumulation": _plain_flag("cublas_allow_fp16_accumulation"),
    "backend.cublas.library": _library("blas", "_BlasBackend"),
    "backend.linalg_library": _library("linalg", "_LinalgBackend"),
    "backend.sdp.flash": _flag("_get_flash_sdp_enabled", "_set_sdp_use_flash"),
    "backend.sdp.mem_efficient": _flag("_get_mem_efficient_sdp_enabled", "_set_sdp_use_mem_efficient"),
    "backend.sdp.math": _flag("_get_math_sdp_enabled", "_set_sdp_use_math"),
    "backend.sdp.cudnn": _flag("_get_cudnn_sdp_enabled", "_set_sdp_use_cudnn"),
    "backend.sdp.math_reduced_precision": _plain_flag("math_sdp_allow_fp16_bf16_reduction"),
    "backend.mha_fastpath": Setting(
        lambda torch: torch.backends.mha.get_fastpath_enabled,
        lambda torch, text: torch.backends.mha.set_fastpath_enabled(text == "True"),
    ),
    "backend.mkldnn.enabled": _plain_flag("mkldnn_enabled"),
    "backend.mkldnn.deterministic": _plain_flag("mkldnn_deterministic"),
    "backend.mkldnn.matmul_precision": _mkldnn_precision("matmul"),
    "backend.mkldnn.conv_precision": _mkldnn_precision("conv"),
    "backend.mkldnn.rnn_precision": _mkldnn_precision("rnn"),
    "backend.nnpack": _plain_flag("nnpack_enabled"),
    "backend.opt_einsum": Setting(
        lambda torch: partial(getattr, torch.backends.opt_einsum, "enabled"),
        lambda torch, text: setattr(torch.backends.opt_einsum, "enabled", text == "True"),
    ),
}


def getters(torch: Any) -> dict[str, Callable[[], Any]]:
    """For the settings that this version of torch has."""
    found = {}
    for fact_id, setting in SETTINGS.items():
        try:
            getter = setting.getter(torch)
            getter()
        except (AttributeError, RuntimeError, TypeError):
            continue
        found[fact_id] = getter
    return found


def read_settings(torch: Any) -> dict[str, str]:
    """As the calling thread sees them: autocast and flush-to-zero belong to a thread."""
    return {fact_id: SETTINGS[fact_id].show(getter()) for fact_id, getter in getters(torch).items()}


def apply_setting(torch: Any, fact_id: str, value: str) -> None:
    """Raises KeyError for an id that cannot be set."""
    setter = SETTINGS[fact_id].setter
    if setter is None:
        raise KeyError(fact_id)
    setter(torch, value)


def pin_settings(torch: Any, values: Mapping[str, str]) -> None:
    """Sets them, and sets them again after each call by which the script could change one. For reruns only."""
    applying = False

    def apply() -> None:
        nonlocal applying
        if not applying:
            applying = True
            try:
                for fact_id, value in values.items():
                    setting = SETTINGS[fact_id]
                    if setting.show(setting.getter(torch)()) != value:
                        apply_setting(torch, fact_id, value)
            finally:
                applying = False

    def then_apply(setter: Callable[..., Any]) -> Callable[..., Any]:
        def pinned(*args: Any, **kwargs: Any) -> Any:
            result = setter(*args, **kwargs)
            apply()
            return result

        return pinned

    apply()
    words = ("cudnn", "cublas", "sdp", "mkldnn", "nnpack", "precision", "determ", "default_", "preferred")
    for name in dir(torch._C):
        if name.startswith("_set_") and any(word in name for word in words):
            setattr(torch._C, name, then_apply(getattr(torch._C, name)))
    for owner, name in (
        (torch, "set_num_threads"),
        (torch, "set_flush_denormal"),
        (torch.backends.mha, "set_fastpath_enabled"),
    ):
        setattr(owner, name, then_apply(getattr(owner, name)))
    # torch.backends.cudnn.benchmark and its like hold the native setters that they found at import.
    for module in (torch.backends, torch.backends.cudnn, torch.backends.mkldnn, torch.backends.opt_einsum):
        for attribute in vars(type(module)).values():
            if isinstance(attribute, torch.backends.ContextProp):
                attribute.setter = then_apply(attribute.setter)


class SettingsLog:
    """The settings at the first step, and the steps at which they changed."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._getters = getters(torch)
        self._often: list[Callable[[], Any]] = []
        self._often_values: list[Any] = []
        self._next_whole = -1
        self.first = self._last = self._read()
        self.changes: dict[str, list[tuple[int, str]]] = {fact_id: [] for fact_id in self._getters}
        self.inner: dict[str, str] = {}  # values that held only inside the model

    def _read(self) -> dict[str, str]:
        return {fact_id: SETTINGS[fact_id].show(getter()) for fact_id, getter in self._getters.items()}

    def observe(self, step: int) -> None:
        if step < self._next_whole and [getter() for getter in self._often] == self._often_values:
            return
        self._last = self._read()
        if self._next_whole < 0:  # the first tensor may have been watched before the script was set up
            self.first = self._last
        for fact_id, value in self._last.items():
            changes = self.changes[fact_id]
            if value != (changes[-1][1] if changes else self.first[fact_id]) and len(changes) < MOST_CHANGES:
                changes.append((step, value))
        seldom = _SELDOM + _SELDOM_ON["cuda" if self._torch.cuda.is_initialized() else "cpu"]
        self._often = [getter for fact_id, getter in self._getters.items() if not fact_id.startswith(seldom)]
        self._often_values = [getter() for getter in self._often]
        self._next_whole = step + (SLOW_INTERVAL if step > 1 else 1)

    def observe_inner(self) -> None:
        if [getter() for getter in self._often] != self._often_values:
            for fact_id, value in self._read().items():
                if value != self._last[fact_id]:
                    self.inner.setdefault(fact_id, value)
