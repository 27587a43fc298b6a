"""Turns sums of layers into as few kernel calls as it can, and lays out their memory as a `Program`.

A value stays symbolic until it is materialized. Until then a batch norm folds into its weights, a sum
merges its terms and an activation is fused into its last kernel. Arrays here are (1, H, W, C) placeholders for memory.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from . import layers
from .launch import Kernel, allocate_aligned, pad_to_vector_width
from .program import Program, UnsupportedOperationError
from .simd import LANES


@dataclass(frozen=True)
class Term:
    """`kernel` on `x`, which may be half the size of its value. The last axis of `weight` is the output's channels.

    `multiply` takes either a constant `weight` or a computed `factor`.
    """

    kernel: Kernel
    x: np.ndarray
    weight: Any = None
    options: tuple = ()
    factor: np.ndarray | None = None

    @property
    def is_identity(self) -> bool:
        return self.kernel is layers.multiply and self.factor is None and bool((self.weight == 1).all())


@dataclass
class Value:
    """act(sum(terms) + bias), or `parts` concatenated on the channels. `axes` is torch's axis order, as "bchw"."""

    axes: str
    shape: tuple[int, ...]
    terms: list[Term] = field(default_factory=list)
    bias: Any = 0.0
    act: int = layers.IDENTITY
    parts: list["Value"] = field(default_factory=list)
    # Caches that `replace` drops: the arrays of this value's statistics, keyed by eps,
    # and an array whose sum over the first axis equals this value.
    statistics: dict[float, np.ndarray] = field(default_factory=dict, init=False)
    stack: np.ndarray | None = field(default=None, init=False)

    @classmethod
    def from_array(cls, axes: str, x: np.ndarray) -> "Value":
        return cls(axes, x.shape, [Term(layers.multiply, x, np.ones((1, x.shape[3]), np.float32))])

    @property
    def source(self) -> np.ndarray | None:
        """The underlying array, possibly before upsampling, or None if the value needs computation."""
        is_single_term = len(self.terms) == 1 and self.act == layers.IDENTITY and not np.any(self.bias)
        return self.terms[0].x if is_single_term and self.terms[0].is_identity else None


@dataclass
class _Buffer:
    array: np.ndarray
    memory: str
    offset: int = 0
    first_use: int = -1
    last_use: int = -1

    @property
    def size(self) -> int:
        """The size rounded up to LANES, plus one vector for the kernels that read past the last pixel."""
        return (self.array.size + 2 * LANES - 1) // LANES * LANES


class Builder:
    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []
        self._steps: list[tuple[Kernel, int, tuple]] = []

    def allocate(self, *shape: int) -> np.ndarray:
        self._buffers.append(_Buffer(allocate_aligned(*shape), "scratch"))
        return self._buffers[-1].array

    def add_constant(self, values: np.ndarray) -> np.ndarray:
        """Copy `values` into the program's constants, padded to a multiple of LANES."""
        self._buffers.append(_Buffer(pad_to_vector_width(values), "constants"))
        return self._buffers[-1].array

    def add_call(self, kernel: Kernel, out: np.ndarray, *arguments: Any, tasks: int | None = None) -> np.ndarray:
        self._steps.append((kernel, tasks or out.shape[1], (out, *arguments)))
        return out

    def materialize(self, value: Value) -> np.ndarray:
        """Compute `value`, once."""
        if value.source is not None and value.source.shape == value.shape:
            return value.source
        out = self._emit_calls(value, self.allocate(*value.shape))
        value.terms, value.bias, value.act, value.parts = (
            Value.from_array(value.axes, out).terms,
            0.0,
            layers.IDENTITY,
            [],
        )
        return out

    def _emit_calls(self, value: Value, out: np.ndarray) -> np.ndarray:
        if value.parts:
            split_indices = np.cumsum([part.shape[3] for part in value.parts[:-1]])
            for part, view in zip(value.parts, np.split(out, split_indices, 3), strict=True):
                self._emit_calls(part, view)
            return out

        terms = _merge_filters([term for term in value.terms if term.x.shape[-2] == out.shape[2]])
        half_size_terms = [term for term in value.terms if term.x.shape[-2] != out.shape[2]]
        if half_size_terms:
            add = self.materialize(
                Value(value.axes, (1, out.shape[1] // 2, out.shape[2] // 2, out.shape[3]), half_size_terms)
            )
        elif len(terms) > 1 and (identity_indices := [i for i, term in enumerate(terms) if term.is_identity]):
            add = terms.pop(identity_indices[0]).x
        else:
            add = layers.EMPTY_ARRAY
        zeros = np.zeros((1, out.shape[3]), np.float32)
        terms = terms or Value.from_array(value.axes, self._broadcast_constant(zeros, out)).terms
        for count, term in enumerate(terms, 1):
            if term.factor is not None:
                weight = np.broadcast_to(term.factor, out.shape)
            else:
                weight = (
                    self._broadcast_constant(term.weight, out)
                    if term.kernel is layers.multiply
                    else self.add_constant(term.weight)
                )
            bias, act = (zeros + value.bias, value.act) if count == len(terms) else (zeros, layers.IDENTITY)
            add = self.add_call(term.kernel, out, term.x, weight, *term.options, self.add_constant(bias), add, act)
        return out

    def _broadcast_constant(self, channels: np.ndarray, template: np.ndarray) -> np.ndarray:
        return np.broadcast_to(self.add_constant(channels)[:, : template.shape[3]], template.shape)

    def build_program(self, source: np.ndarray, target: np.ndarray) -> Program:
        starts = np.array([buffer.array.ctypes.data for buffer in self._buffers])
        stops = starts + [buffer.array.nbytes for buffer in self._buffers]

        def find_buffer(x: np.ndarray) -> _Buffer:
            for index in np.flatnonzero((starts <= x.ctypes.data) & (x.ctypes.data < stops)):
                return self._buffers[index]
            raise UnsupportedOperationError("A change of shape needs a copy.")

        for step_index, arguments in enumerate([[source], *(step[2] for step in self._steps), [target]]):
            for buffer in (find_buffer(x) for x in arguments if isinstance(x, np.ndarray) and x.size):
                buffer.first_use, buffer.last_use = step_index if buffer.first_use < 0 else buffer.first_use, step_index
        scratch = _assign_offsets(
            [buffer for buffer in self._buffers if buffer.memory == "scratch" and buffer.first_use >= 0]
        )
        constants, size = [], 0
        for buffer in self._buffers:
            if buffer.memory == "constants":
                buffer.offset, size = size, size + buffer.array.size
                constants.append(buffer.array.ravel())

        def serialize_argument(x: Any) -> Any:
            if not isinstance(x, np.ndarray):
                return x
            if not x.size:
                return ["scratch", 0, x.shape, x.strides]
            buffer = find_buffer(x)
            return [buffer.memory, buffer.offset + (x.ctypes.data - buffer.array.ctypes.data) // 4, x.shape, x.strides]

        steps = [
            [kernel.name, tasks, [serialize_argument(x) for x in arguments]] for kernel, tasks, arguments in self._steps
        ]
        plan = {
            "input": serialize_argument(source),
            "output": serialize_argument(target),
            "scratch": scratch,
            "steps": steps,
        }
        return Program(plan, np.concatenate(constants))


def _assign_offsets(buffers: list[_Buffer]) -> int:
    """Give each buffer the offset of the most recently dead one of its size, or a new one. Return the total size.

    With equal sizes, each thread's rows stay at the addresses that its core has cached. Packing any sizes together
    takes 40% less memory, and 10% longer on two threads.
    """
    buffers_by_offset: dict[int, _Buffer] = {}
    end = 0
    for buffer in sorted(buffers, key=lambda buffer: buffer.first_use):
        dead = [
            other
            for other in buffers_by_offset.values()
            if other.size == buffer.size and other.last_use < buffer.first_use
        ]
        buffer.offset = max(dead, key=lambda other: other.last_use).offset if dead else end
        buffers_by_offset[buffer.offset] = buffer
        end = max(end, buffer.offset + buffer.size)
    return end


def _merge_filters(terms: list[Term]) -> list[Term]:
    """Merge the undilated filters and scalings of one array into one filter."""
    for term in terms:
        if term.kernel is layers.depthwise and term.options[0] == 1:
            filtering = [t for t in terms if t.kernel in (layers.depthwise, layers.multiply) and t.factor is None]
            mergeable = [t for t in filtering if t.x is term.x and t.options[:1] in [(), (1,)]]
            filters = [t.weight if t.kernel is layers.depthwise else t.weight[None] for t in mergeable]
            height, width, _ = np.max([f.shape for f in filters], 0)
            total = sum(np.pad(f, [((height - len(f)) // 2,), ((width - f.shape[1]) // 2,), (0,)]) for f in filters)
            cross = not np.delete(np.delete(total, height // 2, 0), width // 2, 1).any()
            merged = replace(term, weight=total, options=(1, int(cross)))
            return [merged, *(t for t in terms if all(t is not other for other in mergeable))]
    return terms
