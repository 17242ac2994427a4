"""The fingerprint of the present process, with or without a record."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from reprotrack.observed.fingerprint.hardware import cuda_is_running, gpu_facts, host_facts, torch_facts
from reprotrack.observed.fingerprint.libraries import (
    blas_thread_facts,
    is_cuda_library,
    library_facts,
    loaded_libraries,
)
from reprotrack.observed.fingerprint.modules import import_order, module_files
from reprotrack.observed.fingerprint.packages import imported_facts, installed_versions, listed_facts
from reprotrack.observed.fingerprint.variables import variable_facts
from reprotrack.observed.torch.settings import read_settings
from reprotrack.observed.watch.variables import present_environment
from reprotrack.schema.facts import Fact


def loaded_facts(files: Mapping[str, str], installed: Mapping[str, str]) -> list[Fact]:
    """What grows as a process runs: packages, native libraries, GPUs."""
    torch = sys.modules.get("torch")
    uses_cuda = cuda_is_running(torch) or "cupy" in sys.modules
    libraries = [
        library for library in loaded_libraries(ask_cuda=uses_cuda) if uses_cuda or not is_cuda_library(library.name)
    ]
    facts = imported_facts(files, installed) + library_facts(libraries) + blas_thread_facts(libraries)
    return facts + (torch_facts(torch) + gpu_facts(torch, libraries) if torch else [])


def machine_facts() -> list[Fact]:
    """Describes torch and the GPU as far as this process has loaded and started them."""
    files, installed, environment = module_files(), installed_versions(), present_environment()
    facts = [*host_facts(), *listed_facts(installed), *loaded_facts(files, installed), import_order(files, {})]
    facts += [fact for fact in variable_facts(environment, environment, {}) if "read_by" not in fact.detail]
    if torch := sys.modules.get("torch"):
        facts += [Fact(fact_id, "environment", value) for fact_id, value in read_settings(torch).items()]
    return sorted(facts, key=lambda fact: fact.id)
