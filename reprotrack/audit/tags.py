"""The MLflow tags that docs/audit.md promises."""

# On a job's run, and the first three on a blessing.
SUITE = "reprotrack.suite"
JOB = "reprotrack.job"
PLATFORM = "reprotrack.platform"
STATUS = "reprotrack.audit"  # on the parent run too
PARENT = "mlflow.parentRunId"

# On a blessing.
KEY = "reprotrack.blessing.key"
NUMBER = "reprotrack.blessing.number"
RUN_ID = "reprotrack.blessing.run_id"
RUN_NAME = "reprotrack.blessing.run_name"
HASH = "reprotrack.blessing.hash"
WHO = "reprotrack.blessing.who"
WHY = "reprotrack.blessing.why"

BASELINES_SUFFIX = "-baselines"  # of the experiment that holds the blessings
