"""Compiles kernels, caches them on disk and distributes their tasks over threads.

A kernel is a function of a task index, arrays and scalars. Its tasks write to disjoint memory and are partitioned
by shape alone, so results are bitwise equal for any thread count. Only `_dispatch_tasks` is compiled as a parallel
function: that takes Numba a second or more for each, and a kernel compiled once can also run without threads.
"""

import hashlib
import logging
import math
import os
import sys
import threading
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ..utils.cache import get_cache_directory
from ..utils.cpu_count import get_usable_cpu_count
from ..utils.package import BUNDLES_DIRECTORY, PACKAGE_DIRECTORY
from .simd import HELPER_OPTIONS, LANES, OPTIONS, intrinsic

logger = logging.getLogger(__name__)

# The annotations that a kernel's parameters may have, besides int and float. Arrays may have any strides.
Array2 = Annotated[np.ndarray, types.Array(types.float32, 2, "A", readonly=True)]
Array3 = Annotated[np.ndarray, types.Array(types.float32, 3, "A", readonly=True)]
Array4 = Annotated[np.ndarray, types.Array(types.float32, 4, "A", readonly=True)]
Array5 = Annotated[np.ndarray, types.Array(types.float32, 5, "A", readonly=True)]
_SCALAR_TYPES = {int: types.int64, float: types.float32}

# Numba notices changes only in a function's own file, and its cache entries work under one package name alone.
_SOURCES = [Path(__file__).with_name(f"{name}.py") for name in ("simd", "launch", "layers", "scan")]
SOURCE_HASH = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()
_CACHE_KEY = hashlib.sha256(f"{__name__} {SOURCE_HASH}".encode()).hexdigest()[:12]

# Numba caches beside the source by default, and nothing is written into an installed package.
if BUNDLES_DIRECTORY.is_relative_to(PACKAGE_DIRECTORY) and "NUMBA_CACHE_DIR" not in os.environ:
    os.environ["NUMBA_CACHE_DIR"] = str(get_cache_directory() / "numba")
    numba.core.config.reload_config()

# Numba's workqueue pool aborts if two threads enter it, so all copies of this package in a process share one lock.
_POOL_LOCK = vars(numba).setdefault("_edgeseg_pool_lock", threading.Lock())
if hasattr(os, "register_at_fork"):
    # The pool's threads do not survive a fork, so a child holds the lock permanently.
    os.register_at_fork(after_in_child=lambda: _POOL_LOCK.acquire(blocking=False))


def allocate_aligned(*shape: int) -> np.ndarray:
    """An uninitialized float32 array whose vectors do not straddle cache lines."""
    size = math.prod(shape)
    memory = np.empty(size + LANES, np.float32)
    start = -memory.ctypes.data // 4 % LANES
    return memory[start : start + size].reshape(shape)


def pad_to_vector_width(values: np.ndarray) -> np.ndarray:
    """A dense float32 copy, with its last axis zero-padded to a multiple of LANES."""
    width = values.shape[-1]
    out = allocate_aligned(*values.shape[:-1], width + -width % LANES)
    out[..., :width], out[..., width:] = values, 0
    return out


def _compile_cached(compiler: Callable, template: Any, name: str, signature: Any, scope: dict, **options: Any) -> Any:
    """Compile a copy of `template` that sees `scope` as globals, and has a cache entry of its own."""
    function = FunctionType(template.__code__, globals() | scope)
    function.__qualname__ = f"{name}_{_CACHE_KEY}"
    try:
        return compiler(signature, cache=True, **options)(function)
    except (RuntimeError, OSError) as error:  # No cache directory is writable.
        compiled = compiler(signature, **options)(function)
        logger.warning("Cannot cache kernel %s, so each process recompiles it. Set NUMBA_CACHE_DIR: %s", name, error)
        return compiled


@intrinsic
def _call_task(typing: Any, function: Any, frame: Any, task: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.intp_t] * 2)
        builder.call(builder.inttoptr(values[0], function_type.as_pointer()), values[1:])

    return types.void(types.intp, types.intp, types.intp), codegen


def _dispatch_tasks(function: int, frame: int, task_count: int) -> None:
    for task in numba.prange(task_count):
        _call_task(function, frame, task)


@cache
def _compile_dispatcher(parallel: bool) -> Any:
    torch: Any = sys.modules.get("torch")
    thread_count = torch.get_num_threads() if hasattr(torch, "get_num_threads") else 0
    compiled = _compile_cached(
        numba.cfunc, _dispatch_tasks, f"dispatch{parallel:d}", "void(intp, intp, intp)", {}, parallel=parallel
    )
    # Numba resets OpenMP's thread count as it starts its pool.
    if thread_count and torch.get_num_threads() != thread_count:
        torch.set_num_threads(thread_count)
    return compiled


@intrinsic
def _launch_tasks(typing: Any, dispatcher: Any, task_count: Any, body: Any, arguments: Any) -> Any:
    """Store `arguments` in a stack frame, and pass `dispatcher` a C function that runs one task of `body` on it."""
    compiled = body.dispatcher.get_compile_result(types.void(types.int64, *arguments))

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        word = cgutils.intp_t
        frame = cgutils.alloca_once_value(builder, values[3])
        function = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [word] * 2), "task")
        function.linkage = "internal"
        inner = ir.IRBuilder(function.append_basic_block())
        unpacked = cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(function.args[0], frame.type)))
        context.add_linking_libs([compiled.library])
        context.call_internal_no_propagate(inner, compiled.fndesc, compiled.signature, [function.args[1], *unpacked])
        inner.ret_void()
        callee = builder.inttoptr(values[0], ir.FunctionType(ir.VoidType(), [word] * 3).as_pointer())
        builder.call(callee, [builder.ptrtoint(function, word), builder.ptrtoint(frame, word), values[1]])

    return types.void(dispatcher, task_count, body, arguments), codegen


def _run_kernel_body(dispatcher: int, task_count: int, arguments: tuple) -> None:
    _launch_tasks(dispatcher, task_count, body, arguments)  # type: ignore[name-defined]  # noqa: F821 (each Kernel supplies it)


class Kernel:
    """Decorates `function(task, ...)`. Then `kernel(tasks, ...)` runs it for every task, compiling it on first use."""

    def __init__(self, function: Callable) -> None:
        self.function = function
        self.name = function.__name__

    @cached_property
    def _compiled(self) -> Callable:
        hints = [hint for name, hint in self.function.__annotations__.items() if name not in ("task", "return")]
        arguments = types.Tuple([_SCALAR_TYPES.get(hint) or hint.__metadata__[0] for hint in hints])
        signature = types.void(types.intp, types.intp, arguments)
        body = numba.njit(self.function, **HELPER_OPTIONS)
        return _compile_cached(
            numba.njit, _run_kernel_body, self.name, signature, {"body": body}, nogil=True, **OPTIONS
        )

    def __call__(self, task_count: int, *arguments: Any) -> None:
        run_kernels([(self, task_count, arguments)])


def run_kernels(calls: list[tuple[Kernel, int, tuple]]) -> None:
    """Run (kernel, tasks, arguments) in order. If another thread holds the pool, run them serially."""
    thread_count = min(get_usable_cpu_count(), numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
    parallel = thread_count > 1 and _POOL_LOCK.acquire(blocking=False)
    if thread_count > 1 and not parallel:
        logger.debug(
            "Kernels run on 1 thread instead of %d: the pool is in use, or this process was forked.", thread_count
        )
    try:
        dispatcher, serial_dispatcher = _compile_dispatcher(parallel).address, _compile_dispatcher(False).address
        if parallel:
            numba.set_num_threads(thread_count)
        for kernel, task_count, arguments in calls:
            kernel._compiled(dispatcher if task_count > 1 else serial_dispatcher, task_count, arguments)
    finally:
        if parallel:
            _POOL_LOCK.release()
