"""Listening to calls and audit events without changing what they do."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    OnImport = Callable[[str, Callable[[Any], None]], None]

# Python cannot remove an audit hook, so the process has one, and listeners come and go.
_listeners: dict[str, tuple[Callable[..., None], ...]] = {}
_hooked = False


def _audit(event: str, arguments: tuple[Any, ...], listeners: Any = _listeners) -> None:
    """`listeners` is bound here because the hook outlives this module's globals at shutdown."""
    if event in listeners:
        for listener in listeners[event]:
            try:  # noqa: SIM105 (contextlib may be the name of a user's file)
                listener(*arguments)
            except Exception:  # raised here, it would abort the script's own operation
                pass


class Patches:
    def __init__(self, on_import: OnImport) -> None:
        self._on_import = on_import
        self._undo: list[Callable[[], None]] = []
        self._closed = False

    def when_imported(self, name: str, install: Callable[[Any], None]) -> None:
        def guarded(module: Any) -> None:
            try:
                if not self._closed:
                    install(module)
            except (AttributeError, TypeError):  # another version, or a user's file of that name
                pass

        self._on_import(name, guarded)

    def listen(self, event: str, listener: Callable[..., None]) -> None:
        global _hooked
        if not _hooked:
            _hooked = True
            sys.addaudithook(_audit)
        _listeners[event] = (*_listeners.get(event, ()), listener)

        def undo() -> None:
            _listeners[event] = tuple(other for other in _listeners[event] if other is not listener)

        self._undo.append(undo)

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        original = vars(owner)[name]
        setattr(owner, name, replacement)

        def undo() -> None:
            if vars(owner).get(name) is replacement:  # else somebody has wrapped ours, and needs it
                setattr(owner, name, original)

        self._undo.append(undo)

    def wrap(
        self, owner: Any, name: str, before: Callable[..., None] | None = None, after: Callable[..., None] | None = None
    ) -> None:
        """Calls `before(*arguments)` and `after(result, *arguments)` around a function that `owner` itself defines."""
        original = vars(owner).get(name)
        if not callable(original):
            return

        def watched(*args: Any, **kwargs: Any) -> Any:
            if before is not None and not self._closed:
                notify(before, args, kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                # A bare `raise` adds no entry, so the user's traceback does not show this frame.
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise
            if after is not None and not self._closed:
                notify(after, (result, *args), kwargs)
            return result

        vars(watched).update(getattr(original, "__dict__", {}), __wrapped__=original)
        watched.__name__, watched.__doc__ = name, original.__doc__
        # Pickle finds a function by these two, as when np.random.seed is a worker_init_fn.
        in_class = isinstance(owner, type)
        watched.__module__ = owner.__module__ if in_class else owner.__name__
        watched.__qualname__ = f"{owner.__qualname__}.{name}" if in_class else name
        self.replace(owner, name, watched)

    def close(self) -> None:
        self._closed = True
        while self._undo:
            self._undo.pop()()


def notify(listener: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    try:  # noqa: SIM105
        listener(*args, **kwargs)
    except Exception:  # the call has arguments that we do not know; the script must not notice
        pass
