"""Find whether, where, by how much and why two PyTorch runs differ."""

# The observed process imports this file first, so it loads nothing until a name is asked for.

__version__ = "0.1.0"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from reprotrack.api.reading import Comparison, Explanation, Run, compare, explain, load
    from reprotrack.api.recording import Recording, record, step, watch
    from reprotrack.errors import ReprotrackError

__all__ = [
    "Comparison",
    "Explanation",
    "Recording",
    "ReprotrackError",
    "Run",
    "compare",
    "explain",
    "load",
    "record",
    "step",
    "watch",
]


def __getattr__(name: str) -> object:
    if name == "ReprotrackError":
        from reprotrack import errors as home
    elif name in ("Recording", "record", "step", "watch"):
        from reprotrack.api import recording as home  # type: ignore[no-redef]
    elif name in __all__:
        from reprotrack.api import reading as home  # type: ignore[no-redef]
    else:
        raise AttributeError(f"module 'reprotrack' has no attribute {name!r}")
    globals()[name] = value = getattr(home, name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
