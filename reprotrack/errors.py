"""The one error that users see."""


class ReprotrackError(Exception):
    """Bad input or usage. The message names the thing, its value and the way out; docs/messages.md lists the slugs."""

    def __init__(self, message: str, slug: str) -> None:
        super().__init__(message, slug)
        self.message = message
        self.slug = slug

    def __str__(self) -> str:
        return f"{self.message} [{self.slug}]"


class DamagedRecord(ReprotrackError):
    """A file of a run folder is missing, altered, or past a stated limit."""

    def __init__(self, path: object, problem: str) -> None:
        super().__init__(
            f"{path} is damaged: {problem}. Restore the run folder from MLflow or a backup, or record the run again.",
            "damaged-record",
        )
        self.args = (path, problem)
