"""Runs a suite of jobs, and compares each with the run that was blessed as its baseline.

`suite` reads the file and `suite_runner` runs it, one job after another or through `fan_out`. For each job,
`job_runner` starts the command (`job_command`, `job_process`), judges the records (`verdicts`, `baselines`) and stores
the outcome in MLflow (`child_run`, under the audit's `parent_run`).
"""
