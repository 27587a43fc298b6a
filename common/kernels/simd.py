"""Explicit float32 vectors for Numba, which its auto-vectoriser does not match. LLVM maps them to any processor.

A vector is LANES consecutive floats. A block is ROWS vectors that are processed together, to hide latency.
`+ - * /` work on both, and broadcast the smaller operand, which may be a scalar. Memory is accessed through
pointers from `get_pointer`. Offsets are in floats: one offset addresses a vector, and the tuple from `get_row_offsets`
addresses a block. Nothing is bounds-checked.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba import config, extending, njit, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 16
_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES  # type: ignore[attr-defined]
# A block must fit in the registers together with its temporaries.
ROWS = 8 if "+avx512f" in _FEATURES else 4

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_I32, LANES)
_POINTER = types.CPointer(types.float32)

# Without Numba's runtime there are no reference counts for threads to contend for, and no allocations to fail.
OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
HELPER_OPTIONS: dict[str, Any] = OPTIONS | {"no_cpython_wrapper": True}
inline: Callable[[Callable], Any] = njit(forceinline=True, **HELPER_OPTIONS)
intrinsic: Any = extending.intrinsic  # Numba's stubs take the typing context for a caller's argument.


class Vectors(types.Type):
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"Vectors({count})")


@register_model(Vectors)
class _VectorsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Vectors) -> None:
        super().__init__(manager, numba_type, ir.ArrayType(_FLOATS, numba_type.count))


def _splat_scalar(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, _I32(0))
    return builder.shuffle_vector(vector, vector, _INTS(None))


def _map_rows(emit: Callable, *numba_types: Any) -> tuple[Any, Callable]:
    """The signature and code of an operation that `emit(builder, ...)` writes for one vector, over every row."""
    count = max(getattr(numba_type, "count", 1) for numba_type in numba_types)

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def extract_row(numba_type: Any, value: Any, index: int) -> Any:
            if isinstance(numba_type, Vectors | types.UniTuple):
                return builder.extract_value(value, index % numba_type.count)
            if isinstance(numba_type, types.Float):
                return _splat_scalar(builder, context.cast(builder, value, numba_type, types.float32))
            return value

        operands = list(zip(signature.args, values, strict=True))
        # In reverse, so that where `get_row_offsets` repeats an offset, the valid row is stored last.
        results = [emit(builder, *(extract_row(*operand, i) for operand in operands)) for i in reversed(range(count))]
        return cgutils.pack_array(builder, results[::-1])

    return Vectors(count)(*numba_types), codegen


def _define_operator(function: Callable, instruction: str) -> None:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        return getattr(builder, instruction)(a, b, flags=["contract"])

    def infer_result_type(a: Any, b: Any) -> Any:
        is_vector = [
            isinstance(numba_type, Vectors) for numba_type in (a, b) if not isinstance(numba_type, types.Float)
        ]
        return _map_rows(emit, a, b)[0].return_type if is_vector and all(is_vector) else None

    def lower_operation(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _map_rows(emit, *signature.args)[1](context, builder, signature, values)

    type_callable(function)(lambda context: infer_result_type)
    for pair in (Vectors, Vectors), (Vectors, types.Float), (types.Float, Vectors):
        lower_builtin(function, *pair)(lower_operation)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, f"i{_name}"), _instruction)


def _call_llvm_function(builder: Any, name: str, result: Any, *values: Any) -> Any:
    function_type = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)


def _get_vector_address(builder: Any, pointer: Any, offset: Any, lanes: int = LANES) -> Any:
    return builder.bitcast(builder.gep(pointer, [offset]), ir.VectorType(ir.FloatType(), lanes).as_pointer())


def _build_lane_mask(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", _INTS(list(range(LANES))), _splat_scalar(builder, builder.trunc(count, _I32)))


@intrinsic
def get_pointer(typing: Any, base: Any, *index: Any) -> Any:
    """A pointer to `base[index]`, with missing indices as 0, where `base` is an array or a pointer."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        indices = cgutils.unpack_tuple(builder, values[1])
        if base == _POINTER:
            return builder.gep(values[0], indices)
        array = context.make_array(base)(context, builder, values[0])
        pointer = array.data
        for i, stride in zip(indices, cgutils.unpack_tuple(builder, array.strides), strict=False):
            pointer = builder.gep(pointer, [builder.mul(i, builder.ashr(stride, _I64(2)))])
        return pointer

    return _POINTER(base, types.StarArgTuple.from_types([types.int64] * len(index))), codegen


@intrinsic
def cast_to_int64_pointer(typing: Any, pointer: Any) -> Any:
    """The same memory as 64-bit integers."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], _I64.as_pointer())

    return types.CPointer(types.int64)(pointer), codegen


@intrinsic
def get_row_offsets(typing: Any, start: Any, stop: Any, stride: Any, shift: Any) -> Any:
    """The offsets `(row >> shift) * stride` of ROWS rows from `start`. Rows are clamped to `stop - 1`."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start, stop, stride, shift = values
        last = builder.sub(stop, _I64(1))
        indices = [
            _call_llvm_function(builder, "llvm.smin.i64", _I64, builder.add(start, _I64(i)), last) for i in range(ROWS)
        ]
        return cgutils.pack_array(builder, [builder.mul(builder.ashr(i, shift), stride) for i in indices])

    return types.UniTuple(types.int64, ROWS)(*[types.int64] * 4), codegen


@intrinsic
def load(typing: Any, pointer: Any, offset: Any) -> Any:
    return _map_rows(lambda builder, p, i: builder.load(_get_vector_address(builder, p, i), align=4), pointer, offset)


@intrinsic(prefer_literal=True)
def load_partial(typing: Any, pointer: Any, offset: Any, count: Any) -> Any:
    """Read only the first `count` lanes. The rest are 0. A literal `count` needs no mask, which is faster."""
    literal_count = getattr(count, "literal_value", 0)

    def emit(builder: Any, pointer: Any, offset: Any, count: Any) -> Any:
        if literal_count:
            part = builder.load(_get_vector_address(builder, pointer, offset, literal_count), align=4)
            return builder.shuffle_vector(
                part, part.type(None), _INTS([min(lane, literal_count) for lane in range(LANES)])
            )
        arguments = (
            _get_vector_address(builder, pointer, offset),
            _I32(4),
            _build_lane_mask(builder, count),
            _FLOATS(None),
        )
        return _call_llvm_function(builder, "llvm.masked.load.v16f32.p0", _FLOATS, *arguments)

    return _map_rows(emit, pointer, offset, count)


@intrinsic
def load_in_bounds(typing: Any, pointer: Any, index: Any, length: Any, stride: Any) -> Any:
    """The vectors at `index * stride`, or 0 where `index` is outside `range(length)`."""

    def emit(builder: Any, pointer: Any, index: Any, length: Any, stride: Any) -> Any:
        in_bounds = builder.icmp_unsigned("<", index, length)
        offset = builder.mul(builder.select(in_bounds, index, _I64(0)), stride)
        return builder.select(
            in_bounds, builder.load(_get_vector_address(builder, pointer, offset), align=4), _FLOATS(None)
        )

    return _map_rows(emit, pointer, index, length, stride)


@intrinsic
def load_broadcast(typing: Any, pointer: Any, offset: Any) -> Any:
    """One float from memory, in every lane."""
    return _map_rows(lambda builder, p, i: _splat_scalar(builder, builder.load(builder.gep(p, [i]))), pointer, offset)


@intrinsic
def broadcast_scalar(typing: Any, value: Any, offset: Any) -> Any:
    """`value` in the shape that `load` gives for `offset`."""
    return _map_rows(lambda builder, value, offset: value, value, offset)


@intrinsic
def store(typing: Any, pointer: Any, offset: Any, value: Any) -> Any:
    def emit(builder: Any, pointer: Any, offset: Any, value: Any) -> Any:
        builder.store(value, _get_vector_address(builder, pointer, offset), align=4)
        return value

    return _map_rows(emit, pointer, offset, value)


@intrinsic(prefer_literal=True)
def store_partial(typing: Any, pointer: Any, offset: Any, value: Any, count: Any) -> Any:
    """Write only the first `count` lanes. A literal `count` needs no mask, which is faster."""
    literal_count = getattr(count, "literal_value", 0)

    def emit(builder: Any, pointer: Any, offset: Any, value: Any, count: Any) -> Any:
        if literal_count:
            part = builder.shuffle_vector(value, value, ir.VectorType(_I32, literal_count)(list(range(literal_count))))
            builder.store(part, _get_vector_address(builder, pointer, offset, literal_count), align=4)
            return value
        arguments = value, _get_vector_address(builder, pointer, offset), _I32(4), _build_lane_mask(builder, count)
        _call_llvm_function(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), *arguments)
        return value

    return _map_rows(emit, pointer, offset, value, count)


@intrinsic
def prefetch(typing: Any, pointer: Any, offset: Any) -> Any:
    """Start fetching a vector that will be needed soon. Any address is safe."""

    def emit(builder: Any, pointer: Any, offset: Any) -> Any:
        _call_llvm_function(
            builder, "llvm.prefetch.p0", ir.VoidType(), builder.gep(pointer, [offset]), _I32(0), _I32(2), _I32(1)
        )
        return _FLOATS(None)

    return _map_rows(emit, pointer, offset)


@intrinsic
def maximum(typing: Any, a: Any, b: Any) -> Any:
    """A NaN in `a` is kept."""
    return _map_rows(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a), a, b)


@intrinsic
def minimum(typing: Any, a: Any, b: Any) -> Any:
    """A NaN in `a` is kept."""
    return _map_rows(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), b, a), a, b)


@intrinsic
def where_positive(typing: Any, a: Any, b: Any) -> Any:
    """`b` where `a` is above 0, and 0 elsewhere."""
    zero = _FLOATS(None)
    return _map_rows(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, zero), b, zero), a, b)


@intrinsic
def sqrt(typing: Any, a: Any) -> Any:
    return _map_rows(lambda builder, a: _call_llvm_function(builder, "llvm.sqrt.v16f32", _FLOATS, a), a)


@intrinsic
def mask_lanes(typing: Any, a: Any, count: Any) -> Any:
    """Set all but the first `count` lanes to 0."""
    return _map_rows(
        lambda builder, a, count: builder.select(_build_lane_mask(builder, count), a, _FLOATS(None)), a, count
    )


@intrinsic
def swap_lanes(typing: Any, a: Any, distance: Any) -> Any:
    """Exchange the lanes that are `distance` apart, which is a literal power of 2."""
    if not isinstance(distance, types.IntegerLiteral):
        return None
    order = _INTS([lane ^ distance.literal_value for lane in range(LANES)])
    return _map_rows(lambda builder, a, distance: builder.shuffle_vector(a, a, order), a, distance)


@intrinsic
def sum_rows(typing: Any, block: Any) -> Any:
    """The sum of a block's rows."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        add = partial(builder.fadd, flags=["contract"])
        return cgutils.pack_array(builder, [reduce(add, cgutils.unpack_tuple(builder, values[0]))])

    return Vectors(1)(block), codegen


@intrinsic
def sum_groups_of_four(typing: Any, block: Any, unit: Any) -> Any:
    """Pack a block of 4 rows into one vector. Each group of 4 * `unit` lanes gets, for every row in turn, the sum of
    that row's 4 runs of `unit` lanes in the group. With units of 1 and then 4, 16 vectors become their 16 totals."""
    if not isinstance(unit, types.IntegerLiteral):
        return None
    size = unit.literal_value
    runs = [group + run for group in range(0, LANES, 4 * size) for run in (0, 2 * size, LANES, LANES + 2 * size)]
    even, odd = (_INTS([run + start + lane for run in runs for lane in range(size)]) for start in (0, size))

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def add_pairwise(a: Any, b: Any) -> Any:
            return builder.fadd(builder.shuffle_vector(a, b, even), builder.shuffle_vector(a, b, odd))

        a, b, c, d = cgutils.unpack_tuple(builder, values[0])
        return cgutils.pack_array(builder, [add_pairwise(add_pairwise(a, b), add_pairwise(c, d))])

    return Vectors(1)(block, unit), codegen


@intrinsic
def _scale_by_power(typing: Any, value: Any, power: Any) -> Any:
    """Add the integer in the low bits of `power` to the exponent of `value`."""

    def emit(builder: Any, value: Any, power: Any) -> Any:
        exponent = builder.shl(builder.bitcast(power, _INTS), _INTS([23] * LANES))
        return builder.bitcast(builder.add(builder.bitcast(value, _INTS), exponent), _FLOATS)

    return _map_rows(emit, value, power)


@inline
def accumulate(pointer: Any, offset: Any, value: Any) -> None:
    store(pointer, offset, load(pointer, offset) + value)


LOG2_E = 1.4426950408889634
_ROUNDER = 1.5 * 2**23  # Adding this to a float32 leaves its nearest integer in the low bits.


@inline
def _split_exponent(x: Any) -> Any:
    """Return the nearest integer and the remainder. `x` is clamped at -60 to avoid slow denormals."""
    x = maximum(x, -60.0)
    integer = x + _ROUNDER
    return integer, x - (integer - _ROUNDER)


@inline
def approximate_exp2(x: Any) -> Any:
    """2 ** x within 2e-4, and near 0 its distance from 1 within 5e-4 of itself, which is what a slow decay needs."""
    integer, f = _split_exponent(x)
    return _scale_by_power(1.0 + f * (0.6931783 + f * (0.24202912 + f * 0.0555038)), integer)


@inline
def exp2(x: Any) -> Any:
    """2 ** x within 2e-7, for x below 127."""
    integer, f = _split_exponent(x)
    tail = 0.055507337 + f * (0.009671513 + f * 0.0013264727)
    return _scale_by_power(1.0 + f * (0.693147 + f * (0.24022242 + f * tail)), integer)


@inline
def sigmoid(x: Any) -> Any:
    return 1.0 / (1.0 + exp2(minimum(x * -LOG2_E, 60.0)))


@inline
def softplus(x: Any) -> Any:
    # max(x, 0) + log(1 + e) with e = exp(-|x|), and the logarithm as the series of 2 artanh(e / (2 + e)).
    e = exp2(minimum(x * LOG2_E, x * -LOG2_E))
    s = e / (2.0 + e)
    q = s * s
    return maximum(x, 0.0) + s * (2.0 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9 + q * 0.2)))))


@inline
def matmul(
    out: Any, a: Any, a_row: int, a_column: int, b: Any, height: int, depth: int, width: int, add_to_output: bool
) -> None:
    """out = a @ b, added to `out` if `add_to_output`. `out` and `b` are dense, and `a` has the given strides."""
    for i in range(0, height, ROWS):
        target, source = get_row_offsets(i, height, width, 0), get_row_offsets(i, height, a_row, 0)
        # Two vectors of columns at a time, since each float of `a` takes a load of its own.
        for j in range(0, width - LANES, 2 * LANES):
            left = load(get_pointer(out, j), target) if add_to_output else broadcast_scalar(0.0, target)
            right = load(get_pointer(out, j + LANES), target) if add_to_output else broadcast_scalar(0.0, target)
            for k in range(depth):
                factor = load_broadcast(get_pointer(a, k * a_column), source)
                left += factor * load(b, k * width + j)
                right += factor * load(b, k * width + j + LANES)
            store(get_pointer(out, j), target, left)
            store(get_pointer(out, j + LANES), target, right)
        if width % (2 * LANES):
            total = load(get_pointer(out, width - LANES), target) if add_to_output else broadcast_scalar(0.0, target)
            for k in range(depth):
                total += load_broadcast(get_pointer(a, k * a_column), source) * load(b, (k + 1) * width - LANES)
            store(get_pointer(out, width - LANES), target, total)
