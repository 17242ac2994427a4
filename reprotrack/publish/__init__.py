"""The uploader: the process that mirrors a run folder to MLflow."""
