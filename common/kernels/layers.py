"""Kernels for ordinary layers, on (B, H, W, C) arrays whose channels are adjacent in memory.

Unless documented otherwise, a kernel's task is one row of one image of `out`. Weights and biases have their last axis
padded to a multiple of LANES. A kernel whose last parameters are `bias, add, act` writes `act(result + bias + add)`,
where `add` is empty, or has the size of `out`, or half of it and is upsampled by nearest neighbour.
Kernels prefetch the next row, which the hardware prefetcher misses. That halves the time of a 3x3 filter.
"""

import math
from typing import Any

from .launch import Array2, Array3, Array4, Array5, Kernel, allocate_aligned
from .simd import (
    LANES,
    ROWS,
    accumulate,
    broadcast_scalar,
    get_pointer,
    get_row_offsets,
    inline,
    load,
    load_broadcast,
    load_in_bounds,
    load_partial,
    mask_lanes,
    matmul,
    maximum,
    prefetch,
    sigmoid,
    sqrt,
    store,
    store_partial,
    sum_rows,
    swap_lanes,
    where_positive,
)

IDENTITY, RELU, SIGMOID, SILU = range(4)
EMPTY_ARRAY = allocate_aligned(0, 0, 0, 0)


@inline
def _get_pixel_offsets(x: Any, j: int) -> Any:
    """The offsets of a block of pixels from column `j`."""
    return get_row_offsets(j, x.shape[2], x.strides[2] >> 2, 0)


@inline
def _load_channels(pointer: Any, offsets: Any, count: int) -> Any:
    if count >= LANES:
        return load(pointer, offsets)
    return load_partial(pointer, offsets, 8) if count == 8 else load_partial(pointer, offsets, count)


@inline
def _store_with_epilogue(result: Any, out: Any, b: int, i: int, j: int, c: int, bias: Any, add: Any, act: int) -> None:
    count = out.shape[3] - c
    result += load(get_pointer(bias), c)
    if add.shape[0]:
        shift = 1 if add.shape[2] < out.shape[2] else 0
        result += _load_channels(
            get_pointer(add, b, i >> shift, 0, c), get_row_offsets(j, out.shape[2], add.strides[2] >> 2, shift), count
        )
    if act == RELU:
        result = maximum(result, 0.0)
    elif act != IDENTITY:
        gate = sigmoid(result)
        result = gate if act == SIGMOID else gate * result
    target, pixels = get_pointer(out, b, i, 0, c), _get_pixel_offsets(out, j)
    prefetch(get_pointer(out, b, i + 1, 0, c), pixels)
    if count >= LANES:
        store(target, pixels, result)
    elif count == 8:
        store_partial(target, pixels, result, 8)
    elif count == 1:
        store_partial(target, pixels, result, 1)
    else:
        store_partial(target, pixels, result, count)


@Kernel
def linear(task: int, out: Array4, x: Array4, weight: Array2, bias: Array2, add: Array4, act: int) -> None:
    """x @ weight."""
    b, i = task // out.shape[1], task % out.shape[1]
    for j in range(0, out.shape[2], ROWS):
        pixels = _get_pixel_offsets(x, j)
        for c in range(0, x.shape[3], LANES):
            prefetch(get_pointer(x, b, i + 1, 0, c), pixels)
        for c in range(0, out.shape[3], LANES):
            total = broadcast_scalar(0.0, pixels)
            for k in range(x.shape[3]):
                total += load_broadcast(get_pointer(get_pointer(x, b, i), k), pixels) * load(get_pointer(weight, k), c)
            _store_with_epilogue(total, out, b, i, j, c, bias, add, act)


@Kernel
def linear_gradient(task: int, out: Array3, x: Array2, dy: Array2) -> None:
    """out[task] = x.T @ dy over the task's range of rows. `dy` is dense, and a multiple of LANES wide."""
    start, stop = task * len(x) // len(out), (task + 1) * len(x) // len(out)
    for i in range(start, stop, 64):
        matmul(
            get_pointer(out, task),
            get_pointer(x, i),
            1,
            x.strides[0] >> 2,
            get_pointer(dy, i),
            x.shape[1],
            min(64, stop - i),
            dy.shape[1],
            i > start,
        )


@inline
def _get_filter_columns(weight: Any, row: int, cross: int) -> tuple[int, int]:
    """Return the start and stop of the columns that a filter's row uses."""
    middle = weight.shape[1] // 2
    return (middle, middle + 1) if cross and row != weight.shape[0] // 2 else (0, weight.shape[1])


@inline
def _load_padded_block(pointer: Any, j: int, width: int, stride: int) -> Any:
    """A block of pixels from column `j`, with zeros beyond both ends of the row."""
    if j >= 0 and j + ROWS <= width:
        return load(get_pointer(pointer, j * stride), get_row_offsets(0, ROWS, stride, 0))
    return load_in_bounds(pointer, get_row_offsets(j, j + ROWS, 1, 0), width, stride)


@Kernel
def depthwise(
    task: int, out: Array4, x: Array4, weight: Array3, dilation: int, cross: int, bias: Array2, add: Array4, act: int
) -> None:
    """Correlate with odd-sized filters (rows, columns, C), or if `cross` with their middle row and column alone.

    It reads whole vectors, so unless C is a multiple of LANES, `x` needs LANES floats of padding after it.
    """
    _, height, width, channels = out.shape
    b, i, stride = task // height, task % height, x.strides[2] >> 2
    radius, block = weight.shape[1] // 2 * dilation, get_row_offsets(0, ROWS, stride, 0)
    for j in range(0, width, ROWS):
        for c in range(0, channels, LANES):
            total = broadcast_scalar(0.0, block)
            prefetch(get_pointer(x, b, i + weight.shape[0] // 2 * dilation + 1, j, c), block)
            for row in range(weight.shape[0]):
                source = i + (row - weight.shape[0] // 2) * dilation
                if 0 <= source < height:
                    line, (first, last) = get_pointer(x, b, source, 0, c), _get_filter_columns(weight, row, cross)
                    if radius <= j <= width - ROWS - radius:
                        for k in range(first, last):
                            total += load(get_pointer(line, (j - radius + k * dilation) * stride), block) * load(
                                get_pointer(weight, row, k), c
                            )
                    else:
                        for k in range(first, last):
                            total += _load_padded_block(line, j - radius + k * dilation, width, stride) * load(
                                get_pointer(weight, row, k), c
                            )
            _store_with_epilogue(total, out, b, i, j, c, bias, add, act)


@Kernel
def depthwise_gradient(task: int, out: Array4, dbias: Array2, x: Array4, dy: Array4, dilation: int, cross: int) -> None:
    """Add each image's gradients to out (rows, columns, B, C) and dbias (B, C). A task is one vector of channels."""
    _, height, width, channels = x.shape
    b, c = task // (channels // LANES), task % (channels // LANES) * LANES
    stride, dy_stride = x.strides[2] >> 2, dy.strides[2] >> 2
    radius, block = out.shape[1] // 2 * dilation, get_row_offsets(0, ROWS, stride, 0)
    for i in range(height):
        for j in range(0, width, ROWS):
            prefetch(get_pointer(x, b, i + out.shape[0] // 2 * dilation + 1, j, c), block)
            prefetch(get_pointer(dy, b, i + 1, j, c), block)
            dy_block = _load_padded_block(get_pointer(dy, b, i, 0, c), j, width, dy_stride)
            accumulate(get_pointer(dbias, b), c, sum_rows(dy_block))
            for row in range(out.shape[0]):
                source = i + (row - out.shape[0] // 2) * dilation
                if 0 <= source < height:
                    line, (first, last) = get_pointer(x, b, source, 0, c), _get_filter_columns(out, row, cross)
                    if radius <= j <= width - ROWS - radius:
                        for k in range(first, last):
                            window = load(get_pointer(line, (j - radius + k * dilation) * stride), block)
                            accumulate(get_pointer(out, row, k, b), c, sum_rows(dy_block * window))
                    else:
                        for k in range(first, last):
                            window = _load_padded_block(line, j - radius + k * dilation, width, stride)
                            accumulate(get_pointer(out, row, k, b), c, sum_rows(dy_block * window))


@Kernel
def multiply(task: int, out: Array4, x: Array4, factor: Array4, bias: Array2, add: Array4, act: int) -> None:
    """x * factor, where `factor` may be broadcast along any axis."""
    b, i = task // out.shape[1], task % out.shape[1]
    for j in range(0, out.shape[2], ROWS):
        for c in range(0, out.shape[3], LANES):
            count, pointer, pixels = out.shape[3] - c, get_pointer(factor, b, i, 0, c), _get_pixel_offsets(factor, j)
            scale = _load_channels(pointer, pixels, count) if factor.strides[3] else load_broadcast(pointer, pixels)
            _store_with_epilogue(
                _load_channels(get_pointer(x, b, i, 0, c), _get_pixel_offsets(x, j), count) * scale,
                out,
                b,
                i,
                j,
                c,
                bias,
                add,
                act,
            )


@Kernel
def silu(task: int, out: Array4, x: Array4, dy: Array4) -> None:
    """SiLU(x), or with a `dy` that is not empty, the gradient for x. C is a multiple of LANES."""
    b, i = task // out.shape[1], task % out.shape[1]
    for j in range(out.shape[2]):
        for c in range(0, out.shape[3], LANES):
            value = load(get_pointer(x, b, i, j), c)
            gate = sigmoid(value)
            scale = load(get_pointer(dy, b, i, j), c) * (1.0 + value * (1.0 - gate)) if len(dy) else value
            store(get_pointer(out, b, i, j), c, gate * scale)


@inline
def _sum_lanes(v: Any) -> Any:
    v += swap_lanes(v, 8)
    v += swap_lanes(v, 4)
    v += swap_lanes(v, 2)
    return v + swap_lanes(v, 1)


@inline
def _sum_stack(x: Any, b: int, i: int, c: int, pixels: Any) -> Any:
    total = _load_channels(get_pointer(x, 0, b, i, 0, c), pixels, x.shape[4] - c)
    for n in range(1, len(x)):
        total += _load_channels(get_pointer(x, n, b, i, 0, c), pixels, x.shape[4] - c)
    return total


@Kernel
def layer_norm(
    task: int, out: Array4, x: Array5, weight: Array2, eps: float, moments: Array4, bias: Array2, add: Array4, act: int
) -> None:
    """Normalise each pixel of the sum over the first axis of `x`, and scale it by `weight`.

    Unless it is empty, `moments` (2, B, H, W) gets the means and 1 / sqrt(variance + eps).
    """
    _, height, width, channels = out.shape
    b, i = task // height, task % height
    for j in range(0, width, ROWS):
        pixels = get_row_offsets(j, width, x.strides[3] >> 2, 0)
        mean, variance = broadcast_scalar(0.0, pixels), broadcast_scalar(0.0, pixels)
        for c in range(0, channels, LANES):
            mean += _sum_stack(x, b, i, c, pixels)
        mean = _sum_lanes(mean) * (1 / channels)
        for c in range(0, channels, LANES):
            deviation = mask_lanes(_sum_stack(x, b, i, c, pixels) - mean, channels - c)
            variance += deviation * deviation
        scale = 1.0 / sqrt(_sum_lanes(variance) * (1 / channels) + eps)
        if len(moments):
            store_partial(get_pointer(moments, 0, b, i), get_row_offsets(j, width, 1, 0), mean, 1)
            store_partial(get_pointer(moments, 1, b, i), get_row_offsets(j, width, 1, 0), scale, 1)
        for c in range(0, channels, LANES):
            _store_with_epilogue(
                (_sum_stack(x, b, i, c, pixels) - mean) * scale * load(get_pointer(weight), c),
                out,
                b,
                i,
                j,
                c,
                bias,
                add,
                act,
            )


@Kernel
def row_statistics(task: int, out: Array4, x: Array4) -> None:
    """Fill out (B, H, 3, C) with each row's mean, variance and maximum. C is a multiple of LANES."""
    _, height, width, channels = x.shape
    b, i, stride = task // height, task % height, x.strides[2] >> 2
    for c in range(0, channels, LANES):
        line = get_pointer(x, b, i, 0, c)
        # Sums about the first pixel do not cancel where the mean is much larger than the variance.
        origin = max_value = load(line, 0)
        total, squares = broadcast_scalar(0.0, 0), broadcast_scalar(0.0, 0)
        for j in range(width):
            value = load(line, j * stride)
            total += value - origin
            squares += (value - origin) * (value - origin)
            max_value = maximum(value, max_value)
        mean = total * (1 / width)
        store(get_pointer(out, b, i, 0), c, origin + mean)
        store(get_pointer(out, b, i, 1), c, maximum(squares * (1 / width) - mean * mean, 0.0))
        store(get_pointer(out, b, i, 2), c, max_value)


@Kernel
def image_statistics(task: int, out: Array4, by_row: Array4, eps: float) -> None:
    """Merge an image's `row_statistics` into out (B, 1, 3, C): mean, 1 / sqrt(variance + eps) and maximum."""
    height = by_row.shape[1]
    for c in range(0, out.shape[3], LANES):
        origin = max_value = load(get_pointer(by_row, task, 0, 0), c)
        mean, variance = broadcast_scalar(0.0, 0), broadcast_scalar(0.0, 0)
        for i in range(height):
            mean += load(get_pointer(by_row, task, i, 0), c) - origin
        mean = origin + mean * (1 / height)
        for i in range(height):
            deviation = load(get_pointer(by_row, task, i, 0), c) - mean
            variance += load(get_pointer(by_row, task, i, 1), c) + deviation * deviation
            max_value = maximum(load(get_pointer(by_row, task, i, 2), c), max_value)
        store(get_pointer(out, task, 0, 0), c, mean)
        store(get_pointer(out, task, 0, 1), c, 1.0 / sqrt(variance * (1 / height) + eps))
        store(get_pointer(out, task, 0, 2), c, max_value)


@Kernel
def norm_gradient(
    task: int, out: Array4, x: Array4, dy: Array4, coefficients: Array3, relu: int, compute_sums: int
) -> None:
    """Both passes of the gradient of `act((x - mean) * scale + bias)`, where mean and scale are statistics of `x`.

    `coefficients` (B, 5, C) holds mean, scale, bias, p and q. Let g be the gradient before `act`.
    With `compute_sums`, fill out (B, H, 2, C) with each row's sums of g and g * (x - mean).
    Without it, write `(g - p - q * (x - mean)) * scale`.
    """
    b, i = task // x.shape[1], task % x.shape[1]
    for c in range(0, x.shape[3], LANES):
        mean, scale, bias = (
            load(get_pointer(coefficients, b, 0), c),
            load(get_pointer(coefficients, b, 1), c),
            load(get_pointer(coefficients, b, 2), c),
        )
        p, q = load(get_pointer(coefficients, b, 3), c), load(get_pointer(coefficients, b, 4), c)
        total, product = broadcast_scalar(0.0, 0), broadcast_scalar(0.0, 0)
        for j in range(x.shape[2]):
            prefetch(get_pointer(x, b, i + 1, j), c)
            prefetch(get_pointer(dy, b, i + 1, j), c)
            deviation, g = load(get_pointer(x, b, i, j), c) - mean, load(get_pointer(dy, b, i, j), c)
            if relu:
                g = where_positive(deviation * scale + bias, g)
            if compute_sums:
                total += g
                product += g * deviation
            else:
                store(get_pointer(out, b, i, j), c, (g - p - q * deviation) * scale)
        if compute_sums:
            store(get_pointer(out, b, i, 0), c, total)
            store(get_pointer(out, b, i, 1), c, product)


@Kernel
def channel_max(task: int, out: Array4, x: Array4) -> None:
    """Each pixel's maximum over the channels. C is a multiple of LANES."""
    b, i = task // out.shape[1], task % out.shape[1]
    for j in range(0, out.shape[2], ROWS):
        max_value = load(get_pointer(x, b, i), _get_pixel_offsets(x, j))
        for c in range(LANES, x.shape[3], LANES):
            max_value = maximum(load(get_pointer(x, b, i, 0, c), _get_pixel_offsets(x, j)), max_value)
        max_value = maximum(max_value, swap_lanes(max_value, 8))
        max_value = maximum(max_value, swap_lanes(max_value, 4))
        max_value = maximum(max_value, swap_lanes(max_value, 2))
        store_partial(
            get_pointer(out, b, i), _get_pixel_offsets(out, j), maximum(max_value, swap_lanes(max_value, 1)), 1
        )


@Kernel
def max_pool(task: int, out: Array4, x: Array4) -> None:
    """The maximum of each 2x2 pixels. C is a multiple of LANES."""
    b, i, right = task // out.shape[1], task % out.shape[1], x.strides[2] >> 2
    for j in range(out.shape[2]):
        upper, lower = get_pointer(x, b, 2 * i, 2 * j), get_pointer(x, b, 2 * i + 1, 2 * j)
        for c in range(0, out.shape[3], LANES):
            max_value = maximum(
                maximum(load(upper, c), load(upper, right + c)), maximum(load(lower, c), load(lower, right + c))
            )
            store(get_pointer(out, b, i, j), c, max_value)


@inline
def _get_interpolation_neighbors(index: int, scale: float, size: int) -> tuple[int, int, float]:
    position = max((index + 0.5) * scale - 0.5, 0.0)
    return int(position), min(int(position) + 1, size - 1), position - int(position)


@Kernel
def bilinear(task: int, out: Array4, x: Array4) -> None:
    """Resize without aligning the corners."""
    b, i = task // out.shape[1], task % out.shape[1]
    top, bottom, y_fraction = _get_interpolation_neighbors(i, x.shape[1] / out.shape[1], x.shape[1])
    for j in range(out.shape[2]):
        left, right, x_fraction = _get_interpolation_neighbors(j, x.shape[2] / out.shape[2], x.shape[2])
        for c in range(out.shape[3]):
            upper = get_pointer(x, b, top, left)[c] * (1 - x_fraction) + get_pointer(x, b, top, right)[c] * x_fraction
            lower = (
                get_pointer(x, b, bottom, left)[c] * (1 - x_fraction) + get_pointer(x, b, bottom, right)[c] * x_fraction
            )
            get_pointer(out, b, i, j)[c] = upper * (1 - y_fraction) + lower * y_fraction


@Kernel
def softmax(task: int, out: Array4, x: Array4) -> None:
    """Over the channels, for arrays one pixel wide."""
    b, i = task // out.shape[1], task % out.shape[1]
    source, target, max_value, total = get_pointer(x, b, i), get_pointer(out, b, i), -math.inf, 0.0
    for c in range(x.shape[3]):
        max_value = max(max_value, source[c])
    for c in range(x.shape[3]):
        target[c] = math.exp(source[c] - max_value)
        total += target[c]
    for c in range(x.shape[3]):
        target[c] /= total
