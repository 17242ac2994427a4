"""The table of facts: what each one is, whether a rerun can set it, and which sites it can affect."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import translate
from functools import lru_cache
from typing import Literal

from xxhash import xxh3_64_hexdigest

from reprotrack.schema.facts import Category, Fact

Knob = Literal["argument", "hydra", "variable", "setting", "import-order", "file", "module", "listing", "interpreter"]


@dataclass(frozen=True)
class Kind:
    """In `devices`, `phases` and `operations`, empty means any."""

    category: Category
    about: str  # what it does, as the end of a sentence that begins with the fact
    knob: Knob | None = None
    prior: float = 0.5  # from 0 to 1: how often a difference in it changes bits, before any evidence
    devices: frozenset[str] = frozenset()  # "cpu", "cuda"
    phases: frozenset[str] = frozenset()  # where it usually acts first
    operations: frozenset[str] = frozenset()  # "matmul", "conv", "rnn", "attention", "norm", "collective", "compile"
    kernel: bool = False  # it changes how equal inputs are computed, rather than what is computed
    echo: bool = False  # it usually follows from another fact, which is then the one to report
    harmless: bool = False  # folded away. Judged by name, so one with a knob is still worth a last trial


def _kind(
    category: Category, about: str, knob: Knob | None, prior: float, traits: str = "", *, on: str = "", ops: str = ""
) -> Kind:
    words = frozenset(traits.split())
    return Kind(
        category,
        about,
        knob,
        prior,
        devices=words & {"cpu", "cuda"},
        phases=frozenset(on.split()),
        operations=frozenset(ops.split()),
        kernel="kernel" in words,
        echo="echo" in words,
        harmless="harmless" in words,
    )


def _variable(about: str, prior: float, traits: str = "", *, on: str = "", ops: str = "") -> Kind:
    return _kind("environment", about, "variable", prior, traits, on=on, ops=ops)


def _setting(about: str, prior: float, traits: str = "", *, ops: str = "") -> Kind:
    return _kind("environment", about, "setting", prior, f"kernel echo {traits}", ops=ops)


def _installed(about: str, prior: float, traits: str = "", *, ops: str = "") -> Kind:
    return _kind("environment", about, None, prior, traits, ops=ops)


_BLAS = "matmul attention rnn conv"
_CUDNN = "conv rnn norm attention"
_RANDOM = "init input generator"

# The allow-list of variables: these are recorded whether or not the script reads them. The first match wins.
_VARIABLES: dict[str, Kind] = {
    "CUDA_LAUNCH_BLOCKING CUDA_MODULE_LOADING CUDA_CACHE_* CUDA_VERSION NCCL_DEBUG* NCCL_VERSION TORCH_SHOW_* "
    "TORCH_LOGS* TORCH_CPP_LOG_LEVEL TORCH_DISTRIBUTED_DEBUG TORCH_NCCL_* TORCH_HOME TORCH*_DIR "
    "TRITON_*_DIR CUPY_*_DIR MKL_VERBOSE ONEDNN_VERBOSE DNNL_VERBOSE OMP_DISPLAY_* KMP_SETTINGS KMP_WARNINGS "
    "KMP_INIT_AT_FORK CUDNN_LOG* CUBLAS_LOG* PYTORCH_VERSION PYTORCH_BUILD_* TOKENIZERS_PARALLELISM": _variable(
        "changes logging, caching or timing", 0.02, "harmless"
    ),
    "OMP_NUM_THREADS MKL_NUM_THREADS": _variable("sets how sums are split among threads", 0.8, "cpu kernel"),
    "OPENBLAS_NUM_THREADS GOTO_NUM_THREADS BLIS_NUM_THREADS VECLIB_MAXIMUM_THREADS NUMEXPR_*_THREADS "
    "NUMBA_NUM_THREADS": _variable("sets the threads of numpy's libraries", 0.4, "kernel", on="input watch"),
    "ATEN_CPU_CAPABILITY": _variable("selects the instruction set of torch's CPU kernels", 0.9, "cpu kernel"),
    "ONEDNN_* DNNL_* MKLDNN_* TORCH_MKLDNN_*": _variable("selects oneDNN's kernels", 0.8, "cpu kernel", ops=_BLAS),
    "MKL_CBWR MKL_ENABLE_INSTRUCTIONS MKL_DEBUG_CPU_TYPE": _variable("selects MKL's kernels", 0.8, "cpu kernel"),
    "MKL_* OMP_* GOMP_* KMP_*": _variable("tunes the CPU's thread pool or MKL", 0.3, "cpu kernel"),
    "OPENBLAS_* BLIS_* NVPL_* NPY_* NUMBA_*": _variable("selects numpy's kernels", 0.5, "kernel", on="input watch"),
    "NVIDIA_TF32_OVERRIDE TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": _variable(
        "switches TF32 on or off", 0.9, "cuda kernel", ops=_BLAS
    ),
    "CUBLAS* DISABLE_ADDMM_CUDA_LT TORCH_BLAS_* TORCH_LINALG_* TORCH_CUBLAS* PYTORCH_TUNABLEOP_*": _variable(
        "steers cuBLAS's choice of algorithm", 0.6, "cuda kernel", ops=_BLAS
    ),
    "CUDNN_* TORCH_CUDNN_*": _variable("steers cuDNN's choice of algorithm", 0.6, "cuda kernel", ops=_CUDNN),
    "NCCL_*": _variable("steers how GPUs sum gradients", 0.2, "cuda kernel", on="gradient", ops="collective"),
    "PYTORCH_CUDA_ALLOC_CONF PYTORCH_ALLOC_CONF PYTORCH_NO_CUDA_MEMORY_CACHING": _variable(
        "changes the alignment and workspace of GPU memory", 0.1, "cuda kernel"
    ),
    "CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER NVIDIA_VISIBLE_DEVICES": _variable("selects the GPU", 0.3, "cuda"),
    "CUDA_* CUPY_* TORCH_CUDA_* TRITON_* FLASH_ATTENTION_* NVTE_* HIP_* ROCR_* MIOPEN_*": _variable(
        "tunes GPU libraries", 0.3, "cuda kernel"
    ),
    "TORCHINDUCTOR_* TORCHDYNAMO_* TORCH_COMPILE_* PYTORCH_JIT*": _variable(
        "changes what is compiled, and how", 0.6, "kernel", ops="compile"
    ),
    "TORCH_* PYTORCH_* ATEN_* FBGEMM_* XLA_* JAX_* TF_DETERMINISTIC_* TF_ENABLE_*": _variable(
        "tunes the framework", 0.3, "kernel"
    ),
    "LD_PRELOAD LD_LIBRARY_PATH DYLD_* GLIBC_TUNABLES": _variable("decides which native code is loaded", 0.6, "kernel"),
    "PYTHONHASHSEED": _variable("decides the order of sets of strings", 0.35, on=_RANDOM),
    "PYTHONPATH PYTHONNOUSERSITE PYTHONSAFEPATH": _variable("decides where imports are found", 0.4),
    "PYTHONOPTIMIZE": _variable("removes assert statements", 0.3),
    "PL_GLOBAL_SEED PL_SEED_WORKERS": _variable("seeds Lightning", 0.8, on=_RANDOM),
    "ACCELERATE_* FSDP_*": _variable("configures Accelerate", 0.5),
    "WORLD_SIZE LOCAL_WORLD_SIZE": _variable("is the number of ranks", 0.7, "echo"),
    "TZ LANG LC_ALL LC_COLLATE LC_NUMERIC LC_CTYPE PYTHONUTF8": _variable(
        "changes how dates and text are read", 0.08, on="input watch"
    ),
}

_FACTS: dict[str, Kind] = {
    "env.*": _variable("is read by the script", 0.6),
    "arg.*": _kind("config", "is an argument of the script", "argument", 0.7),
    "launcher.script": _kind("config", "is the program that ran", "argument", 0.7),
    "launcher.python_options": _kind("config", "are the interpreter's options", "argument", 0.3),
    "launcher.*port launcher.rdzv* launcher.*addr launcher.standalone": _kind(
        "config", "only connects the ranks", "argument", 0.02, "harmless"
    ),
    "launcher.*": _kind("config", "is an argument of the launcher", "argument", 0.6),
    "config.hydra.launcher*": _kind("config", "starts the jobs and caps their threads", None, 0.3, "echo"),
    "config.*": _kind("config", "is a key of the config", "hydra", 0.7),
    "code.*": _kind("code", "is source code that ran", "file", 0.6),
    "module.*": _kind("code", "was imported from another file", "module", 0.9),
    "import.order": _kind("environment", "decides which libraries and defaults win", "import-order", 0.4),
    "file.*": _kind("data", "was read by the script", "file", 0.7),
    "listing.*": _kind("data", "is a folder that the script listed", "listing", 0.6, on="input watch"),
    "files.written": _kind("data", "are the run's outputs", None, 0.0, "harmless"),
    "files.*": _kind("data", "sums up the files past the limit", None, 0.3, "echo", on="input watch"),
    "backend.default_dtype": replace(_setting("is the dtype of new tensors", 0.9), kernel=False),
    "backend.autocast.cpu": replace(_setting("lowers the precision of operations", 0.9, "cpu"), knob=None),
    "backend.autocast.cuda": replace(_setting("lowers the precision of operations", 0.9, "cuda"), knob=None),
    "backend.flush_denormal": _setting("turns subnormal numbers into zero", 0.6, "cpu"),
    "backend.tf32.matmul": _setting("rounds float32 products to TF32", 0.9, "cuda", ops="matmul attention"),
    "backend.tf32.conv": _setting("rounds float32 convolutions to TF32", 0.9, "cuda", ops="conv"),
    "backend.tf32.rnn": _setting("rounds float32 recurrent layers to TF32", 0.9, "cuda", ops="rnn"),
    "backend.cudnn.*": _setting("steers cuDNN's choice of algorithm", 0.7, "cuda", ops=_CUDNN),
    "backend.cublas.*": _setting("steers how cuBLAS sums", 0.7, "cuda", ops="matmul attention rnn"),
    "backend.linalg_library": _setting("selects the solver library", 0.4, "cuda"),
    "backend.sdp.cudnn backend.sdp.mem_efficient": _setting(
        "selects the attention kernel", 0.8, "cuda", ops="attention"
    ),
    "backend.sdp.* backend.mha_fastpath": _setting("selects the attention kernel", 0.8, ops="attention"),
    "backend.mkldnn.* backend.nnpack": _setting("selects the CPU's kernels", 0.7, "cpu", ops=_BLAS),
    "backend.deterministic*": _setting("selects deterministic kernels", 0.6),
    "backend.*": _setting("is a setting of torch", 0.4),
    "threads.torch": _setting("sets how sums are split among threads", 0.8, "cpu"),
    "threads.interop": _installed("only schedules whole operations", 0.02, "cpu harmless"),
    "threads.*": _installed("sets how sums are split among threads", 0.3, "cpu kernel echo"),
    "lib.cudnn*": _installed("computes convolutions and attention", 0.8, "cuda kernel", ops=_CUDNN),
    "lib.cublas*": _installed("computes matrix products", 0.8, "cuda kernel", ops=_BLAS),
    "lib.nccl": _installed("sums across GPUs", 0.4, "cuda kernel", ops="collective"),
    "lib.nvidia-*": _installed("is a part of the driver, loaded when its cache is cold", 0.02, "cuda harmless"),
    "lib.cu* lib.nv* lib.torch_cuda": _installed("is a CUDA library", 0.4, "cuda kernel"),
    "lib.mkl* lib.*blas* lib.onednn lib.blis": _installed("computes matrix products", 0.6, "cpu kernel", ops=_BLAS),
    "lib.*": _installed("is native code that was loaded", 0.4, "cpu kernel"),
    "package.torch": _installed("holds the kernels", 0.9, "kernel"),
    "package.nvidia-* package.cupy* package.triton": _installed("holds GPU code", 0.5, "cuda kernel"),
    "package.numpy package.scipy package.pandas package.pillow package.torchvision": _installed("prepares data", 0.6),
    "package.reprotrack package.xxhash": _installed("only records", 0.0, "harmless"),
    "package.*": _installed("is a package that was imported", 0.3),
    "installed.* conda.*": _installed("is the version that the package manager lists", 0.02, "harmless"),
    "python.executable": _kind("environment", "brings its own packages", "interpreter", 0.4),
    "python.*": _installed("is the interpreter", 0.3),
    "gpu.driver": _installed("compiles and runs the kernels", 0.3, "cuda kernel"),
    "gpu.*": _installed("decides which kernels run", 0.9, "cuda kernel"),
    "cpu.capability": _installed("is the instruction set of torch's CPU kernels", 0.85, "cpu kernel echo"),
    "cpu.count": _installed("sets the default number of threads", 0.3, "cpu kernel"),
    "cpu.*": _installed("decides which kernels run", 0.5, "cpu kernel"),
    "host.*": _installed("says where the run took place", 0.01, "harmless"),
    "git.*": _kind("code", "describes the checkout; the files that ran are facts of their own", None, 0.02, "harmless"),
    "seed.hash": _kind("rng", "decides the order of sets of strings", None, 0.3, "echo", on=_RANDOM),
    "seed.cuda": _kind("rng", "seeds the GPU's generator", None, 0.6, "cuda echo"),
    "seed.*": _kind("rng", "seeds a generator", None, 0.7, "echo", on=_RANDOM),
    "resume.generator.*": _kind("rng", "says whether its state was restored", None, 0.5, "echo"),
    "resume.*": _kind("data", "says whether its state was restored", None, 0.5, "echo"),
    "observed.optimizer.*": _kind("config", "is an option of the optimizer", None, 0.6, "echo", on="parameter"),
    "observed.env.*": _installed("was set by the script", 0.4, "echo"),
    "observed.inner.*": _installed("was set inside the model", 0.6, "kernel echo"),
    "unread.*": _installed("says which facts could not be read", 0.0, "harmless"),
    "observed.*": _kind("config", "is what the recorder saw", None, 0.5, "echo"),
}
_UNLISTED = _installed("is a fact that this version does not know", 0.3)

# Names of options, keys and variables that label a run or say where its outputs go.
_LABEL = re.compile(
    r"(.*_)?(out|output|outputs|save|log|logs|logging|result|results|work|run|exp|experiment|tb|tensorboard|report)"
    r"_?(dir|folder|path|root|file|to)|out|output|(run|exp|experiment|job|project)_?(name|id)|project|name|tags?|"
    r"label|comment|notes?|description|ticket|verbose|verbosity|quiet|(no_)?progress(_bar)?|(.*_)?log_?level|"
    r"(wandb|mlflow|comet|neptune|ci|github|slurm_job)_.*|.*_(job|build|run)_(id|number)|"
    r"hostname|user|home|pwd|tmpdir|master_(addr|port)|torchelastic_.*"
)
# Logging often changes nothing, but it may run the model or draw from a generator.
_REPORTING = re.compile(r"(.*_)?(log|logger|logging|print|report|display|plots?|plotting|save|dashboard)(_.*)?")

_KEY_FACTS = (
    "config.* arg.* launcher.* backend.* threads.torch lib.* gpu.* cpu.model cpu.capability python.version seed.* "
    "package.torch package.numpy package.cupy* import.order git.commit git.changes code.* file.* env.* observed.device"
)


def _pattern(globs: str, prefix: str = "") -> re.Pattern[str]:
    return re.compile("|".join(translate(prefix + glob) for glob in globs.split()))


@lru_cache(maxsize=1)
def _rows() -> list[tuple[re.Pattern[str], Kind]]:
    variables = [(_pattern(globs, "env."), kind) for globs, kind in _VARIABLES.items()]
    return variables + [(_pattern(globs), kind) for globs, kind in _FACTS.items()]


_LISTED = [glob.partition("*") for globs in _VARIABLES for glob in globs.split()]


@lru_cache(maxsize=4096)
def is_listed_variable(name: str) -> bool:
    """Whether the variable's value is recorded even if the script never reads it."""
    # Without the patterns, which would take the observed process 20 ms to compile.
    return any(name.startswith(head) and name.endswith(tail) if star else name == head for head, star, tail in _LISTED)


def _by_id(fact_id: str) -> Kind:
    kind = next((kind for pattern, kind in _rows() if pattern.match(fact_id)), _UNLISTED)
    family, _, name = fact_id.partition(".")
    if fact_id.startswith("observed.env."):
        like = _by_id(fact_id.removeprefix("observed."))
        return replace(like, about=kind.about, knob=None, echo=True)
    if family in ("arg", "config", "launcher") or kind is _FACTS["env.*"]:
        plain = name.lower().replace("-", "_")
        whole, last = plain.replace(".", "_"), plain.rpartition(".")[2]
        # model.name and optim.name choose something; only a top-level name is a label.
        if _LABEL.fullmatch(whole) or ("_" in last and _LABEL.fullmatch(last)):
            return replace(kind, about="labels the run or its outputs", prior=0.03, harmless=True)
        if _REPORTING.fullmatch(whole):
            return replace(kind, prior=0.15)
    if family in ("code", "file") and _REPORTING.fullmatch(name.rpartition("/")[2].partition(".")[0].lower()):
        return replace(kind, prior=kind.prior / 2)
    return kind


def describe(fact_id: str, *sides: Fact | None) -> Kind:
    """Give both runs' facts as `sides`, None where a run lacks it: what they hold can make the fact an echo."""
    kind = _by_id(fact_id)
    facts = [fact for fact in sides if fact is not None]
    if not facts:
        return kind
    kind = replace(kind, category=facts[-1].category)
    family = fact_id.partition(".")[0]
    one_sided = len(facts) < len(sides)
    if all(fact.detail.get("read_by") == "nobody" for fact in facts):
        return replace(kind, about="is not known to be read", prior=0.02, harmless=True)
    if all(fact.detail.get("read_by") in ("library", "nobody") for fact in facts):
        return replace(kind, about="is read by a library", prior=min(kind.prior, 0.1))
    if family == "env" and any(fact.detail.get("read_by") == "script" for fact in facts):
        # The script may do anything with it, on any device.
        kind = replace(kind, devices=frozenset(), phases=frozenset(), operations=frozenset())
    if _is_echo(family, facts, one_sided):
        return replace(kind, echo=True, prior=kind.prior / 2)
    if one_sided and family == "package":
        return replace(kind, echo=True, prior=0.05)
    if one_sided and facts[0].detail.get("one_of_many") == "past the limit":
        return replace(kind, about="is one of more files than are recorded one by one", prior=0.02, harmless=True)
    if one_sided and family == "file":
        return replace(kind, prior=0.1 if facts[0].detail.get("one_of_many") else 0.4)
    return kind


def _is_echo(family: str, facts: list[Fact], one_sided: bool) -> bool:
    if family in ("arg", "config"):
        # Typed alike, or not at all: the value changed through a default, a file, a group or an interpolation.
        spellings = {fact.detail.get("typed", "[]") for fact in facts} | ({"[]"} if one_sided else set())
        return len(spellings) == 1 and (one_sided or len(facts) > 1)
    if family == "code" or (family == "file" and "chosen" in facts[0].detail):
        return one_sided
    if family == "module":
        return one_sided and "shadows" not in facts[0].detail
    if family == "listing":
        return one_sided or len({fact.detail.get("set") for fact in facts}) > 1
    if family == "import" and len(facts) == 2:
        first, second = ((fact.value or "").split(", ") for fact in facts)
        return [name for name in first if name in second] == [name for name in second if name in first]
    return False


def _values(facts: Mapping[str, Fact] | Iterable[Fact]) -> list[Fact]:
    return sorted(facts.values() if isinstance(facts, Mapping) else facts, key=lambda fact: fact.id)


def environment_hash(facts: Mapping[str, Fact] | Iterable[Fact]) -> str:
    """Of the environment facts that can matter: equal for two runs of one set-up, on any host."""
    rows = [
        (fact.id, fact.value, fact.changes)
        for fact in _values(facts)
        if fact.category == "environment" and not describe(fact.id, fact).harmless
    ]
    return xxh3_64_hexdigest(ascii(rows).encode())


def key_facts(facts: Mapping[str, Fact] | Iterable[Fact]) -> list[Fact]:
    """Those worth an MLflow param, by id."""
    wanted = _pattern(_KEY_FACTS)
    return [
        fact
        for fact in _values(facts)
        if wanted.match(fact.id)
        and fact.detail.get("read_by") not in ("library", "nobody")
        and not fact.detail.get("one_of_many")
    ]
