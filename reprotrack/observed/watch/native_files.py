"""Libraries that open files in native code, which raises no audit event. Their Python functions are watched instead."""

from __future__ import annotations

from reprotrack.observed.patching import drop_own_frame, look_up, notify

FORWARDS_CALLS = True  # see origins.py

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from reprotrack.observed.watch.deferred import DeferredPatches
    from reprotrack.observed.watch.files import FileWatcher

# Module: the functions that read the path in their first argument. No version need have them all.
_READERS = {
    "torch": ("from_file",),
    "torch.jit": ("load",),
    "safetensors.torch": ("load_file",),
    "safetensors.numpy": ("load_file",),
    "pyarrow": ("memory_map", "input_stream"),
    "pyarrow.parquet": ("read_table", "read_pandas"),
    "pyarrow.feather": ("read_table", "read_feather"),
    "pyarrow.csv": ("read_csv", "open_csv"),
    "pyarrow.json": ("read_json",),
    "pyarrow.dataset": ("dataset",),
    "polars": ("read_csv", "read_parquet", "read_ipc", "scan_csv", "scan_parquet"),
    "cv2": ("imread",),
    "lmdb": ("open",),
    "soundfile": ("read",),
    "torchaudio": ("load",),
    "torchvision.io": ("read_file", "read_image", "decode_image"),
    "xarray": ("open_dataset",),
}
# The same for functions that write the path in their second argument.
_WRITERS = {
    "torch": ("save",),
    "torch.jit": ("save",),
    "safetensors.torch": ("save_file",),
    "safetensors.numpy": ("save_file",),
    "pyarrow.parquet": ("write_table",),
    "pyarrow.feather": ("write_feather",),
}
# Module: the class whose constructor takes a path, and perhaps a mode.
_FILE_CLASSES = {"h5py": "File", "pyarrow.parquet": "ParquetFile"}
_PATH_KEYWORDS = ("f", "filename", "path", "source", "where", "input_file", "file", "name", "uri", "dest")


def watch_native_files(patches: DeferredPatches, files: FileWatcher) -> None:
    def on_read(*args: object, **kwargs: object) -> None:
        files.on_read_dataset(_path_among(args, kwargs))

    def on_write(*args: object, **kwargs: object) -> None:
        files.on_write(_path_among(args[1:], kwargs))

    def on_construct(_file: object, *args: object, **kwargs: object) -> None:
        mode = args[1] if len(args) > 1 else kwargs.get("mode")
        if isinstance(mode, str) and mode.startswith(("w", "x")):
            files.on_write(_path_among(args, kwargs))
        else:
            files.on_read(_path_among(args, kwargs))

    def watch_module(name: str) -> None:
        def install(module: Any) -> None:
            for functions, listener in ((_READERS, on_read), (_WRITERS, on_write)):
                for function in functions.get(name, ()):
                    if callable(vars(module).get(function)):
                        patches.observe(module, function, listener)
            if name == "torch.jit":
                patches.observe(look_up(module, "RecursiveScriptModule"), "save", on_write)
            if name in _FILE_CLASSES:
                patches.observe(look_up(module, _FILE_CLASSES[name]), "__init__", on_construct)

        patches.when_imported(name, "files", install)

    def watch_safe_open(safetensors: Any) -> None:
        patches.replace(safetensors, "safe_open", _watched_class(look_up(safetensors, "safe_open"), on_read))

    for name in {**_READERS, **_WRITERS, **_FILE_CLASSES}:
        watch_module(name)
    patches.when_imported("safetensors", "files", watch_safe_open)


def _path_among(args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    if args:
        return args[0]
    return next((kwargs[name] for name in _PATH_KEYWORDS if name in kwargs), None)


def _watched_class(original: type, listener: Callable[..., None]) -> type:
    """A stand-in for a native class that can be neither patched nor subclassed."""

    class Forwarding(type):
        def __call__(cls, *args: object, **kwargs: object) -> object:
            notify(listener, args, kwargs)
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                drop_own_frame(error)
                raise

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

        def __getattr__(cls, name: str) -> object:
            return getattr(original, name)

    return Forwarding(original.__name__, (), {"__doc__": original.__doc__, "__module__": original.__module__})
