"""Find whether, where, by how much and why two PyTorch runs differ."""

# The observed process imports this file first, so it loads nothing until a name is asked for.

__version__ = "0.1.0"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from reprotrack.api import compare, explain, load, record, step, watch
    from reprotrack.errors import ReprotrackError

__all__ = ["ReprotrackError", "compare", "explain", "load", "record", "step", "watch"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'reprotrack' has no attribute {name!r}")
    from reprotrack import api, errors

    return getattr(errors if name == "ReprotrackError" else api, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
