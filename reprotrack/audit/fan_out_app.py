"""The Hydra app that `fan_out` starts. Its first argument is the batch's folder, and the others are Hydra's."""

from __future__ import annotations

import sys
from pathlib import Path

import hydra
from omegaconf import DictConfig

from reprotrack.audit.fan_out import BatchWorker


def main() -> None:
    worker = BatchWorker(Path(sys.argv.pop(1)))

    @hydra.main(version_base="1.3", config_path=None)
    def run_job(config: DictConfig) -> None:
        worker.run(config.job_index)

    run_job()


if __name__ == "__main__":
    main()
