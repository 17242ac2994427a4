"""Finding runs on this machine and in MLflow, and all talk with an MLflow store."""
