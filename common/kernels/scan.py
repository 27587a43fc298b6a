"""The four-direction selective scan, forward and backward.

A direction is processed CHUNK pixels at a time: gather them, project them to dt, B and C, and run the recurrence with
a channel in each lane and four states in registers. The backward pass starts from the state saved before each chunk,
and recomputes the rest.

A task sums a subset of one image's directions. The first axis of the output indexes these 1, 2 or 4 partial sums.
E and N are multiples of LANES. The weights have the layout of `pack_scan_weights`:
    W (4, E, 2N)            from u to B and C
    V (4, 2 + N + 2R, E)    dt's bias; D; each state's log2 of the decay for a dt of 1; from u to r; from r to dt
"""

from typing import Any

import numpy as np

from .launch import Array3, Array4, Array5, Kernel, allocate_aligned
from .simd import (
    LANES,
    LOG2_E,
    accumulate,
    approximate_exp2,
    broadcast_scalar,
    cast_to_int64_pointer,
    exp2,
    get_pointer,
    inline,
    load,
    load_broadcast,
    matmul,
    prefetch,
    sigmoid,
    softplus,
    store,
    sum_groups_of_four,
    sum_rows,
)

CHUNK = 32
# Added at every step, so that a decaying state never becomes a slow denormal.
_DENORMAL_GUARD = 1e-24


@inline
def _get_four_offsets(start: int, stride: int) -> tuple[int, int, int, int]:
    return start, start + stride, start + 2 * stride, start + 3 * stride


@inline
def _compute_pixel_indices(pixels: Any, direction: int, height: int, width: int, start: int) -> None:
    """Write the indices of the CHUNK pixels from step `start` of a direction."""
    length, stride, wrap_offset = (height, width, 1 - height * width) if direction % 2 else (width, 1, 0)
    pixel, remaining = start * stride + start // length * wrap_offset, length - start % length
    for t in range(CHUNK):
        pixels[t] = pixel if direction < 2 else height * width - 1 - pixel
        pixel, remaining = (pixel + stride, remaining - 1) if remaining > 1 else (pixel + stride + wrap_offset, length)


@inline
def _gather_pixels(out: Any, image: Any, pixels: Any, count: int, E: int) -> None:
    for e in range(0, E, LANES):
        for t in range(count):
            store(out, t * E + e, load(image, pixels[t] * E + e))


@inline
def _scatter_pixels(image: Any, values: Any, pixels: Any, count: int, E: int, add: bool) -> None:
    for e in range(0, E, LANES):
        for t in range(count):
            value = load(values, t * E + e)
            store(image, pixels[t] * E + e, load(image, pixels[t] * E + e) + value if add else value)


@inline
def _fill_zeros(pointer: Any, size: int) -> None:
    for i in range(0, size, LANES):
        store(pointer, i, 0.0)


@inline
def _project_low_rank(out: Any, x: Any, weights: Any, R: int, E: int, partial: Any) -> None:
    """out (R, CHUNK) = weights (R, E) @ x.T, where `matmul` would leave most lanes idle."""
    for r in range(R):
        for t in range(0, CHUNK, 4):
            total = load(x, _get_four_offsets(t * E, E)) * load(weights, r * E)
            for e in range(LANES, E, LANES):
                total += load(x, _get_four_offsets(t * E + e, E)) * load(weights, r * E + e)
            store(partial, 4 * t, sum_groups_of_four(total, 1))
        for t in range(0, CHUNK, LANES):
            store(out, r * CHUNK + t, sum_groups_of_four(load(partial, _get_four_offsets(4 * t, LANES)), 4))


@inline
def _get_dimensions(W: Any, V: Any) -> tuple[int, int, int]:
    """E, N and R."""
    return W.shape[1], W.shape[2] // 2, (V.shape[1] - 2 - W.shape[2] // 2) // 2


@inline
def _project_chunk(BC: Any, rs: Any, linear: Any, us: Any, count: int, W: Any, V: Any, k: int) -> None:
    """From `us`, fill BC (CHUNK, 2N), rs (R, CHUNK) and linear (CHUNK, E), which is dt before its bias and softplus."""
    E, N, R = _get_dimensions(W, V)
    _project_low_rank(rs, us, get_pointer(V, k, 2 + N), R, E, linear)
    matmul(BC, us, E, 1, get_pointer(W, k), count, E, 2 * N, False)
    matmul(linear, rs, 1, CHUNK, get_pointer(V, k, 2 + N + R), count, R, E, False)


@Kernel
def scan_forward(
    task: int, y: Array5, checkpoints: Array5, u: Array4, W: Array3, V: Array3, workspace: Array3, approximate: int
) -> None:
    """Fill y (parts, B, H, W, E), and unless it is empty, checkpoints (4, B, chunks, N, E) with each initial state.

    `approximate` computes the decays with `approximate_exp2`, which is accurate enough for inference.
    """
    image, part = task // len(y), task % len(y)
    (_, height, width, _), (E, N, _) = u.shape, _get_dimensions(W, V)
    source, out = get_pointer(u, image), get_pointer(y, part, image)
    pixels, next_pixels = (
        cast_to_int64_pointer(get_pointer(workspace, task, 0)),
        cast_to_int64_pointer(get_pointer(workspace, task, 0, 2 * CHUNK)),
    )
    us, ys, BC = get_pointer(workspace, task, 1), get_pointer(workspace, task, 2), get_pointer(workspace, task, 3)
    dts, inputs, state = (
        get_pointer(workspace, task, 4),
        get_pointer(workspace, task, 5),
        get_pointer(workspace, task, 6),
    )
    rs, linear = get_pointer(workspace, task, 7), get_pointer(workspace, task, 8)

    for k in range(part, 4, len(y)):
        _fill_zeros(state, N * E)
        _compute_pixel_indices(next_pixels, k, height, width, 0)
        for start in range(0, height * width, CHUNK):
            count = min(CHUNK, height * width - start)
            if len(checkpoints):
                for i in range(0, N * E, LANES):
                    store(get_pointer(checkpoints, k, image, start // CHUNK), i, load(state, i))
            pixels, next_pixels = next_pixels, pixels
            _compute_pixel_indices(next_pixels, k, height, width, start + CHUNK)
            _gather_pixels(us, source, pixels, count, E)
            _project_chunk(BC, rs, linear, us, count, W, V, k)
            for e in range(0, E, LANES):
                bias, D = load(get_pointer(V, k, 0), e), load(get_pointer(V, k, 1), e)
                for t in range(count):
                    u_t, dt = load(us, t * E + e), softplus(load(linear, t * E + e) + bias)
                    store(dts, t * LANES, dt)
                    store(inputs, t * LANES, dt * u_t)
                    store(ys, t * E + e, D * u_t)
                for n in range(0, N, 4):
                    states = _get_four_offsets(n * E + e, E)
                    h, A = load(state, states), load(get_pointer(V, k, 2), states)
                    for t in range(count):
                        # Down a column every pixel misses the cache.
                        prefetch(out if n else source, next_pixels[t] * E + e)
                        B, C = (
                            load_broadcast(BC, _get_four_offsets(2 * t * N + n, 1)),
                            load_broadcast(BC, _get_four_offsets((2 * t + 1) * N + n, 1)),
                        )
                        exponent = load(dts, t * LANES) * A
                        decay = approximate_exp2(exponent) if approximate else exp2(exponent)
                        h = decay * h + (load(inputs, t * LANES) * B + _DENORMAL_GUARD)
                        accumulate(ys, t * E + e, sum_rows(h * C))
                    store(state, states, h)
            _scatter_pixels(out, ys, pixels, count, E, k > part)


@Kernel
def scan_backward(
    task: int,
    du: Array5,
    dW: Array4,
    dV: Array4,
    dy: Array4,
    checkpoints: Array5,
    u: Array4,
    Wt: Array3,
    W: Array3,
    V: Array3,
    workspace: Array3,
) -> None:
    """Fill du (parts, B, H, W, E), and add to each image's dW and dV. `Wt` is W with its last two axes swapped."""
    image, part = task // len(du), task % len(du)
    (_, height, width, _), (E, N, R), chunks = u.shape, _get_dimensions(W, V), checkpoints.shape[2]
    source, dy_image, out = get_pointer(u, image), get_pointer(dy, image), get_pointer(du, part, image)
    pixels, next_pixels = (
        cast_to_int64_pointer(get_pointer(workspace, task, 0)),
        cast_to_int64_pointer(get_pointer(workspace, task, 0, 2 * CHUNK)),
    )
    us, dus, dys = get_pointer(workspace, task, 1), get_pointer(workspace, task, 2), get_pointer(workspace, task, 3)
    BC, dBC, dstate = get_pointer(workspace, task, 4), get_pointer(workspace, task, 5), get_pointer(workspace, task, 6)
    dts, ddts, inputs, dinputs = (
        get_pointer(workspace, task, 7),
        get_pointer(workspace, task, 8),
        get_pointer(workspace, task, 9),
        get_pointer(workspace, task, 10),
    )
    decays, history, partial = (
        get_pointer(workspace, task, 11),
        get_pointer(workspace, task, 12),
        get_pointer(workspace, task, 13),
    )
    rs, drs, linear = (
        get_pointer(workspace, task, 14),
        get_pointer(workspace, task, 15),
        get_pointer(workspace, task, 16),
    )

    for k in range(part, 4, len(du)):
        _fill_zeros(dstate, N * E)
        _compute_pixel_indices(next_pixels, k, height, width, (chunks - 1) * CHUNK)
        for chunk in range(chunks - 1, -1, -1):
            count = min(CHUNK, height * width - chunk * CHUNK)
            pixels, next_pixels = next_pixels, pixels
            _compute_pixel_indices(next_pixels, k, height, width, max(chunk - 1, 0) * CHUNK)
            _gather_pixels(us, source, pixels, count, E)
            _gather_pixels(dys, dy_image, pixels, count, E)
            _project_chunk(BC, rs, linear, us, count, W, V, k)
            for e in range(0, E, LANES):
                bias, D = load(get_pointer(V, k, 0), e), load(get_pointer(V, k, 1), e)
                for t in range(count):
                    dt = softplus(load(linear, t * E + e) + bias)
                    store(dts, t * LANES, dt)
                    store(inputs, t * LANES, dt * load(us, t * E + e))
                    store(ddts, t * LANES, 0.0)
                    store(dinputs, t * LANES, 0.0)

                for n in range(0, N, 4):
                    states = _get_four_offsets(n * E + e, E)
                    h, A = load(get_pointer(checkpoints, k, image, chunk), states), load(get_pointer(V, k, 2), states)
                    prefetch(get_pointer(checkpoints, k, image, chunk - 1), states)
                    for t in range(count):
                        prefetch(source if n == 0 else dy_image if n == 4 else out, next_pixels[t] * E + e)
                        step, B = (
                            _get_four_offsets(4 * t * LANES, LANES),
                            load_broadcast(BC, _get_four_offsets(2 * t * N + n, 1)),
                        )
                        decay = exp2(load(dts, t * LANES) * A)
                        store(decays, step, decay)
                        store(history, step, h)
                        h = decay * h + (load(inputs, t * LANES) * B + _DENORMAL_GUARD)
                        store(partial, (2 * N * t + N + n) * 4, sum_groups_of_four(h * load(dys, t * E + e), 1))
                    dh, dA = load(dstate, states), broadcast_scalar(0.0, states)
                    for t in range(count - 1, -1, -1):
                        step = _get_four_offsets(4 * t * LANES, LANES)
                        B, C = (
                            load_broadcast(BC, _get_four_offsets(2 * t * N + n, 1)),
                            load_broadcast(BC, _get_four_offsets((2 * t + 1) * N + n, 1)),
                        )
                        dh += load(dys, t * E + e) * C
                        store(partial, (2 * N * t + n) * 4, sum_groups_of_four(dh * load(inputs, t * LANES), 1))
                        accumulate(dinputs, t * LANES, sum_rows(dh * B))
                        dh = dh * load(decays, step) + _DENORMAL_GUARD
                        dexponent = dh * load(history, step)
                        accumulate(ddts, t * LANES, sum_rows(dexponent * A))
                        dA += dexponent * load(dts, t * LANES)
                    store(dstate, states, dh)
                    accumulate(get_pointer(dV, image, k, 2), states, dA * (1 / LOG2_E))

                dbias, dD = broadcast_scalar(0.0, 0), broadcast_scalar(0.0, 0)
                for t in range(count):
                    for i in range(2 * t * N, 2 * (t + 1) * N, LANES):
                        total = sum_groups_of_four(load(partial, _get_four_offsets(4 * i, LANES)), 4)
                        store(dBC, i, load(dBC, i) + total if e else total)
                    u_t, dy_t, dinput = load(us, t * E + e), load(dys, t * E + e), load(dinputs, t * LANES)
                    ddt = load(ddts, t * LANES) * (1 / LOG2_E) + dinput * u_t
                    dlinear = ddt * sigmoid(load(linear, t * E + e) + bias)
                    store(linear, t * E + e, dlinear)
                    store(dus, t * E + e, dinput * load(dts, t * LANES) + dy_t * D)
                    dbias += dlinear
                    dD += dy_t * u_t
                accumulate(get_pointer(dV, image, k, 0), e, dbias)
                accumulate(get_pointer(dV, image, k, 1), e, dD)

            # `linear` now holds its own gradient.
            _project_low_rank(drs, linear, get_pointer(V, k, 2 + N + R), R, E, partial)
            matmul(dus, dBC, 2 * N, 1, get_pointer(Wt, k), count, 2 * N, E, True)
            matmul(dus, drs, 1, CHUNK, get_pointer(V, k, 2 + N), count, R, E, True)
            matmul(get_pointer(dW, image, k), us, 1, E, dBC, E, count, 2 * N, True)
            for r in range(R):
                for e in range(0, E, LANES):
                    dW_r, dW_dt = broadcast_scalar(0.0, 0), broadcast_scalar(0.0, 0)
                    for t in range(count):
                        dW_r += load_broadcast(drs, r * CHUNK + t) * load(us, t * E + e)
                        dW_dt += load_broadcast(rs, r * CHUNK + t) * load(linear, t * E + e)
                    accumulate(get_pointer(dV, image, k, 2 + N + r), e, dW_r)
                    accumulate(get_pointer(dV, image, k, 2 + N + R + r), e, dW_dt)
            _scatter_pixels(out, dus, pixels, count, E, k > part)


def allocate_workspace(tasks: int, W: np.ndarray, V: np.ndarray) -> np.ndarray:
    """Scratch memory for either kernel."""
    E, N, R = _get_dimensions.py_func(W, V)
    # An odd number of padding vectors avoids cache-set conflicts between the slots.
    return allocate_aligned(tasks, 17, max(N * E, CHUNK * max(E, R, 8 * N)) + 23 * LANES)
