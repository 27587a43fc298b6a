"""How each torch function that a network may call becomes kernel calls."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..kernels import layers
from ..kernels.builder import Builder, Term, Value
from ..kernels.program import UnsupportedOperationError
from ..kernels.scan import allocate_workspace, scan_forward
from ..kernels.simd import LANES
from ..networks.mambaulite import SelectiveScan2d
from ..scan.backends.numba_scan import pack_scan_weights


def require_support(condition: Any, operation: str) -> None:
    if not condition:
        raise UnsupportedOperationError(f"The CPU kernels cannot run {operation}.")


def _to_pair(x: Any) -> tuple:
    return tuple(x) if isinstance(x, Sequence) else (x, x)


def _require_constant_weights(*weights: Any) -> None:
    require_support(not any(isinstance(weight, Value) for weight in weights), "weights that depend on the image")


class LoweringRules(Builder):
    """A method for each torch function, under its name and with its parameters. The batch is always one image."""

    def _make_additive(self, x: Value) -> Value:
        """`x` as terms and a bias, to which more can be added."""
        if x.parts or x.act != layers.IDENTITY:
            self.materialize(x)
        return x

    def _apply_affine(self, x: Value, scale: Any, shift: Any) -> Value:
        if any(term.factor is not None for term in self._make_additive(x).terms):
            self.materialize(x)
        terms = [replace(term, weight=term.weight * scale) for term in x.terms]
        return replace(x, terms=terms, bias=x.bias * scale + shift)

    def _apply_activation(self, x: Value, act: int) -> Value:
        return replace(self._make_additive(x), act=act)

    def _materialize_vectorized(self, x: Value) -> np.ndarray:
        require_support(x.shape[3] % LANES == 0, f"pooling or a scan over {x.shape[3]} channels")
        return self.materialize(x)

    def _compute_statistics(self, x: Value, eps: float = 0.0) -> list[np.ndarray]:
        """The mean, 1 / sqrt(variance + eps) and the maximum of each channel."""
        array = self._materialize_vectorized(x)
        cached = x.statistics
        if eps not in cached:
            by_row = self.add_call(layers.row_statistics, self.allocate(1, x.shape[1], 3, x.shape[3]), array)
            cached[eps] = self.add_call(layers.image_statistics, self.allocate(1, 1, 3, x.shape[3]), by_row, eps)
        return np.split(cached[eps], 3, 2)

    def _apply_linear(self, x: Value, weight: np.ndarray, bias: Any) -> Value:
        """x @ weight + bias, without concatenating or upsampling `x` first."""
        terms, start = [], 0
        for part in x.parts or [x]:
            array = self.materialize(part) if part.source is None else part.source
            terms.append(Term(layers.linear, array, weight[start : start + part.shape[3]]))
            start += part.shape[3]
        return Value(x.axes, (*x.shape[:3], weight.shape[1]), terms, 0.0 if bias is None else bias)

    def _parse_reduction(self, x: Value, dim: Any, keepdim: bool) -> tuple[bool, str]:
        """Whether a reduction is over the channels rather than the positions, and the remaining axes."""
        axis_names = {x.axes[i] for i in (dim if isinstance(dim, Sequence) else [dim])}
        require_support(axis_names == {"h", "w"} or (axis_names == {"c"} and keepdim), "a reduction over these axes")
        return axis_names == {"c"}, x.axes if keepdim else "bc"

    def linear(self, input: Value, weight: Any, bias: Any = None) -> Value:
        _require_constant_weights(weight, bias)
        require_support(input.axes[-1] == "c", "a linear map over positions")
        return self._apply_linear(input, weight.T, bias)

    def conv2d(
        self, input: Value, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
    ) -> Value:
        _require_constant_weights(weight, bias)
        outputs, _, *kernel_size = weight.shape
        step = _to_pair(dilation)[0]
        preserves_size = _to_pair(padding) == tuple(size // 2 * step for size in kernel_size) and all(
            size % 2 for size in kernel_size
        )
        is_regular = input.axes == "bchw" and _to_pair(stride) == (1, 1) and _to_pair(dilation) == (step, step)
        require_support(preserves_size and is_regular, "a convolution that changes the size")
        if kernel_size == [1, 1] and groups == 1:
            return self._apply_linear(input, weight[:, :, 0, 0].T, bias)
        require_support(outputs == groups and groups in (1, input.shape[3]), "a dense convolution")
        filters = weight.reshape(-1, *kernel_size).transpose(1, 2, 0)
        filtered = Value("bchw", input.shape, [Term(layers.depthwise, self.materialize(input), filters, (step, 0))])
        if groups == 1:
            return self._apply_linear(filtered, np.ones((input.shape[3], 1)), bias)
        return replace(filtered, bias=0.0 if bias is None else bias)

    def batch_norm(
        self,
        input: Value,
        running_mean: Any,
        running_var: Any,
        weight: Any,
        bias: Any,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Value:
        _require_constant_weights(running_mean, running_var, weight, bias)
        require_support(input.axes[1] == "c" and not training, "a batch norm without running statistics")
        scale = (1.0 if weight is None else weight) / np.sqrt(running_var.astype(float) + eps)
        return self._apply_affine(input, scale, (0.0 if bias is None else bias) - running_mean * scale)

    def instance_norm(
        self,
        input: Value,
        running_mean: Any,
        running_var: Any,
        weight: Any,
        bias: Any,
        use_input_stats: bool,
        momentum: float,
        eps: float,
    ) -> Value:
        _require_constant_weights(weight, bias)
        require_support(input.axes == "bchw" and use_input_stats, "an instance norm with running statistics")
        mean, inverse, _ = (Value.from_array("bchw", array) for array in self._compute_statistics(input, eps))
        scale = self._apply_affine(inverse, 1.0 if weight is None else weight, 0.0)
        scaled = self.mul(input, scale)
        return self.add(scaled, self._apply_affine(self.mul(mean, scale), -1.0, 0.0 if bias is None else bias))

    def layer_norm(self, input: Value, normalized_shape: Any, weight: Any, bias: Any, eps: float) -> Value:
        _require_constant_weights(weight, bias)
        require_support(input.axes[-1] == "c" and len(normalized_shape) == 1, "a layer norm over positions")
        stack = self.materialize(input)[None] if input.stack is None else input.stack
        scale = np.ones((1, input.shape[3])) * (1.0 if weight is None else weight)
        term = Term(layers.layer_norm, stack, scale, (eps, layers.EMPTY_ARRAY))
        return Value(input.axes, input.shape, [term], 0.0 if bias is None else bias)

    def scan(self, module: SelectiveScan2d, u: Value) -> Value:
        require_support(u.axes == "bhwc", "a scan over the channels")
        weights = pack_scan_weights(module.W_x, module.W_dt, module.b_dt, module.A_log, module.D)
        W, V = (self.add_constant(x.numpy()) for x in weights)
        array = self._materialize_vectorized(u)
        require_support(array.flags.c_contiguous, "a scan over a slice")
        # Two sums of two directions need less memory traffic than four, but use only two cores.
        parts = 2 if (os.cpu_count() or 1) < 4 else 4
        y, workspace = self.allocate(parts, *u.shape), self.allocate(*allocate_workspace(parts, W, V).shape)
        self.add_call(scan_forward, y, self.allocate(0, 0, 0, 0, 0), array, W, V, workspace, 1, tasks=parts)
        result = Value(u.axes, u.shape, [Value.from_array(u.axes, direction).terms[0] for direction in y])
        result.stack = y
        return result

    def relu(self, input: Value, inplace: bool = False) -> Value:
        return self._apply_activation(input, layers.RELU)

    def silu(self, input: Value, inplace: bool = False) -> Value:
        return self._apply_activation(input, layers.SILU)

    def sigmoid(self, input: Value) -> Value:
        return self._apply_activation(input, layers.SIGMOID)

    def neg(self, input: Value) -> Value:
        return self._apply_affine(input, -1.0, 0.0)

    def _order_operands(self, a: Any, b: Any) -> tuple[Value, Any]:
        """The larger value first, and then a value that broadcasts to it, or a scalar."""
        a, b = sorted([a, b], key=lambda x: -np.prod(x.shape) if isinstance(x, Value) else 0)
        if isinstance(b, Value):
            require_support(a.axes == b.axes and np.broadcast_shapes(a.shape, b.shape) == a.shape, "this broadcast")
            return a, b
        require_support(np.size(b) == 1, "arithmetic with a constant tensor")
        return a, np.asarray(b).item()

    def add(self, input: Any, other: Any) -> Value:
        a, b = self._order_operands(input, other)
        if not isinstance(b, Value):
            return replace(self._make_additive(a), bias=a.bias + b)
        if a.shape != b.shape:
            require_support(a.shape[3] == b.shape[3], "a sum that is broadcast over the channels")
            b = Value.from_array(a.axes, np.broadcast_to(self.materialize(b), a.shape))
        a, b = self._make_additive(a), self._make_additive(b)
        return Value(a.axes, a.shape, a.terms + b.terms, a.bias + b.bias)

    def sub(self, input: Any, other: Any) -> Value:
        return self.add(input, self.neg(other) if isinstance(other, Value) else -other)

    def mul(self, input: Any, other: Any) -> Value:
        a, b = self._order_operands(input, other)
        if not isinstance(b, Value):
            return self._apply_affine(a, b, 0.0)
        return Value(a.axes, a.shape, [Term(layers.multiply, self.materialize(a), factor=self.materialize(b))])

    def mean(self, input: Value, dim: Any, keepdim: bool = False) -> Value:
        over_channels, axes = self._parse_reduction(input, dim, keepdim)
        if over_channels:
            return self._apply_linear(input, np.full((input.shape[3], 1), 1 / input.shape[3]), None)
        return Value.from_array(axes, self._compute_statistics(input)[0])

    def amax(self, input: Value, dim: Any, keepdim: bool = False) -> Value:
        over_channels, axes = self._parse_reduction(input, dim, keepdim)
        if over_channels:
            return Value.from_array(
                axes,
                self.add_call(
                    layers.channel_max, self.allocate(*input.shape[:3], 1), self._materialize_vectorized(input)
                ),
            )
        return Value.from_array(axes, self._compute_statistics(input)[2])

    def softmax(self, input: Value, dim: int) -> Value:
        require_support(input.axes == "bc" and dim in (1, -1), "a softmax over an image")
        return Value.from_array(
            "bc", self.add_call(layers.softmax, self.allocate(*input.shape), self.materialize(input))
        )

    def max_pool2d(
        self,
        input: Value,
        kernel_size: Any,
        stride: Any,
        padding: Any,
        dilation: Any,
        ceil_mode: bool,
        return_indices: bool,
    ) -> Value:
        settings = [_to_pair(setting) for setting in (kernel_size, stride or kernel_size, padding, dilation)]
        is_2x2 = settings == [(2, 2), (2, 2), (0, 0), (1, 1)] and not ceil_mode and not return_indices
        require_support(input.axes == "bchw" and is_2x2, "pooling other than 2x2")
        _, height, width, channels = input.shape
        out = self.allocate(1, height // 2, width // 2, channels)
        return Value.from_array("bchw", self.add_call(layers.max_pool, out, self._materialize_vectorized(input)))

    def interpolate(
        self,
        input: Value,
        size: Any,
        scale_factor: Any,
        mode: str,
        align_corners: Any,
        recompute_scale_factor: Any,
        antialias: bool,
    ) -> Value:
        _, height, width, channels = input.shape
        require_support(input.axes == "bchw" and not align_corners and not antialias, "this resizing")
        if mode == "nearest" and _to_pair(scale_factor) == (2, 2):
            return replace(
                Value.from_array("bchw", self.materialize(input)), shape=(1, 2 * height, 2 * width, channels)
            )
        require_support(mode == "bilinear" and size is not None, "this resizing")
        if _to_pair(size) == (height, width):
            return replace(input)
        return Value.from_array(
            "bchw", self.add_call(layers.bilinear, self.allocate(1, *_to_pair(size), channels), self.materialize(input))
        )

    def cat(self, tensors: Sequence[Value], dim: int = 0) -> Value:
        require_support(
            all(isinstance(x, Value) and x.axes == tensors[0].axes for x in tensors), "a concatenation with a constant"
        )
        first = tensors[0]
        require_support(first.axes[dim] == "c", "a concatenation along a spatial axis")
        return Value(first.axes, (*first.shape[:3], sum(x.shape[3] for x in tensors)), parts=list(tensors))

    def chunk(self, input: Value, chunks: int, dim: int = 0) -> list[Value]:
        require_support(input.axes[dim] == "c" and input.shape[3] % chunks == 0, "this split")
        if len(input.terms) == 1 and input.terms[0].kernel is layers.linear:
            term, shape = input.terms[0], (*input.shape[:3], input.shape[3] // chunks)
            splits = zip(
                np.split(term.weight, chunks, 1), np.split(input.bias + np.zeros(input.shape[3]), chunks), strict=True
            )
            return [replace(input, shape=shape, terms=[replace(term, weight=w)], bias=bias) for w, bias in splits]
        return [Value.from_array(input.axes, view) for view in np.split(self.materialize(input), chunks, 3)]

    def permute(self, input: Value, *dims: Any) -> Value:
        return replace(input, axes="".join(input.axes[i] for i in np.ravel(dims)))

    def getitem(self, input: Value, index: Any) -> Value:
        require_support(input.axes == "bc" and repr(index) == repr(np.s_[:, :, None, None]), "this indexing")
        return replace(input, axes="bchw")

    def flatten(self, input: Value, start_dim: int = 0) -> Value:
        _, height, width, channels = input.shape
        require_support(start_dim == 1 and input.axes == "bchw" and 1 in (channels, height * width), "this flattening")
        return Value.from_array("bc", self.materialize(input).reshape(1, 1, 1, -1))

    def view_as(self, input: Value, other: Value) -> Value:
        require_support(input.axes == "bc" and isinstance(other, Value) and other.axes == "bchw", "this view")
        require_support(1 in (other.shape[3], other.shape[1] * other.shape[2]), "this view")
        return Value.from_array("bchw", self.materialize(input).reshape(other.shape))
