"""Pickles transforms with their lambdas and bundle scripts, for worker processes and for cache keys."""

import hashlib
import io
import pickle
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

CONFIG_REFERENCES = "__local_refs"  # the global through which MONAI resolves `@id` in a `$` expression


class TransformPickler(cloudpickle.Pickler):
    """Also collects the names of the modules whose code the pickle refers to."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.module_names: set[str] = set()
        self.narrowed_functions: list[FunctionType] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType | ModuleType):
            self.module_names.add(value.__name__ if isinstance(value, ModuleType) else value.__module__ or "")
        if isinstance(value, FunctionType) and CONFIG_REFERENCES in value.__globals__:
            # The references are the whole resolved config, with the network and the trainer.
            references, constants = value.__globals__[CONFIG_REFERENCES], iterate_constants(value.__code__)
            used = {name: references[name] for name in constants if isinstance(name, str) and name in references}
            scope = value.__globals__ | {CONFIG_REFERENCES: used}
            value = FunctionType(value.__code__, scope, value.__name__, value.__defaults__, value.__closure__)
            self.narrowed_functions.append(value)  # cloudpickle identifies a scope by its id, which must stay unique
        return super().reducer_override(value)


class HashPickler(TransformPickler):
    def persistent_id(self, value: Any) -> bytes | None:
        """Write every string in full. Pickle refers back to an identical object, and interning varies by process."""
        return value.encode(errors="surrogatepass") if isinstance(value, str) else None


def iterate_constants(code: CodeType) -> Iterator[Any]:
    for constant in code.co_consts:
        yield from iterate_constants(constant) if isinstance(constant, CodeType) else [constant]


def list_script_modules() -> list[str]:
    return [name for name in sys.modules if name.partition(".")[0] == "scripts"]


def pickle_for_workers(value: Any) -> bytes:
    """Pickle `value` so that a new process can load it. That process cannot import a bundle's `scripts`."""
    scripts = [sys.modules[name] for name in list_script_modules()]
    for module in scripts:
        cloudpickle.register_pickle_by_value(module)
    try:
        TransformPickler(file := io.BytesIO()).dump(value)
    finally:
        for module in scripts:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


def hash_with_source(value: Any) -> str:
    """Return a hash of `value` and of the source files of the classes and functions that it refers to.

    A value that cannot be pickled gets a random hash, so that nothing cached is taken for its result.
    """
    pickler = HashPickler(file := io.BytesIO())
    try:
        pickler.dump(value)
    except (TypeError, pickle.PicklingError):  # such as a lock or an open file
        return uuid.uuid4().hex
    digest = hashlib.sha256(file.getvalue())
    for name in sorted(pickler.module_names | set(list_script_modules())):
        if (path := getattr(sys.modules.get(name), "__file__", None)) and path.endswith(".py"):
            digest.update(Path(path).read_bytes())
    return digest.hexdigest()
