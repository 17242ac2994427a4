"""Finding runs, and moving run folders to and from MLflow."""
