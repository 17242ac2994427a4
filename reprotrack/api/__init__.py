"""The Python API that reads and judges runs. `reprotrack` re-exports it, beside `observed.script_api`."""
