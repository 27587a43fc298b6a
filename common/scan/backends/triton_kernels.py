"""The scan's Triton kernels. `triton_scan.py` launches them.

A *sequence* is one image, one direction and one block of 16 channels. It is split into chunks, and one warp scans
one chunk with its (16 channels, 16 states) in registers: once from zero to summarise it, and again from the
initial state that `carry_over_chunks` computes. Unused channels, states and steps are zero-padded.

The first pass projects `u` and stores each step's *terms* (dt, u, B, C and, for the backward pass, dy) as rows of 16
in scan order. So softplus runs once a channel, and the inner loops need no masks and no division.
"""

# Triton reads annotations as device types, and grows tuples while it unrolls a loop.
# mypy: allow-untyped-defs, disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

BLOCK = tl.constexpr(16)  # The smallest dimension that tl.dot takes.
STATE = tl.constexpr(16 * 16)
SPAN = tl.constexpr(8)  # Steps whose states the backward pass holds in registers.
PIXELS = tl.constexpr(32)  # Pixels in a program that merges the directions. At 64, registers spill.
PREFETCH_CHUNKS = tl.constexpr(16)  # Chunks that are loaded at once, to hide the memory's latency.
LOG2_E = tl.constexpr(1.4426950408889634)

# The rows of a step's terms. Its gradients have the first four.
DT, U, B, C, DY = (tl.constexpr(16 * row) for row in range(5))
FORWARD, BACKWARD, GRADIENTS = tl.constexpr(16 * 4), tl.constexpr(16 * 5), tl.constexpr(16 * 4)

# One binary serves every image size, so the one that is checked on a tiny image is the one that runs.
kernel = triton.jit(do_not_specialize=["height", "width", "chunks", "steps"])


@triton.jit
def _split_tf32(x):
    """The leading bits of `x`, which TF32 holds exactly, and the rest."""
    high = (x.to(tl.int32, bitcast=True) & -(1 << 13)).to(tl.float32, bitcast=True)
    return high, x - high


@triton.jit
def _dot_float32(a, b):
    """a @ b on the tensor cores, to about 1e-6. Triton's own "tf32x3" takes more instructions and registers."""
    a_high, a_low = _split_tf32(a)
    b_high, b_low = _split_tf32(b)
    return tl.dot(a_high, b_high, tl.dot(a_low, b_high, tl.dot(a_high, b_low)))


@triton.jit
def _softplus(x):
    z = tl.exp(-tl.abs(x))
    w = 1 + z
    return tl.maximum(x, 0) + tl.log(w) + (z - (w - 1)) / w  # The last term restores what 1 + z rounded away.


@triton.jit
def _softplus_derivative(y):
    """The derivative of softplus from its value: 1 - exp(-y), by its series where that would cancel."""
    return tl.where(y < 0.05, y * (1 - y / 2 * (1 - y / 3 * (1 - y / 4))), 1 - tl.exp(-y))


@triton.jit
def _load_block(matrix, rows: tl.constexpr, columns: tl.constexpr, top, left):
    """The 16x16 block at (top, left) of a matrix, with zeros past its edges."""
    i, j = top + tl.arange(0, BLOCK)[:, None], left + tl.arange(0, BLOCK)[None, :]
    return tl.load(matrix + i * columns + j, (i < rows) & (j < columns), 0.0)


@triton.jit
def _store_block(matrix, rows: tl.constexpr, columns: tl.constexpr, left, block):
    i, j = tl.arange(0, BLOCK)[:, None], left + tl.arange(0, BLOCK)[None, :]
    tl.store(matrix + i * columns + j, block, (i < rows) & (j < columns))


@triton.jit
def _get_pixel_offsets(image, pixel, length, first_channel, E: tl.constexpr):
    """Offsets and mask of 16 channels from `first_channel`, for some pixels of a (batch, length, E) tensor."""
    e = first_channel + tl.arange(0, BLOCK)[None, :]
    return (image * length + pixel[:, None]) * E + e, (pixel[:, None] < length) & (e < E)


@triton.jit
def _load_pixels(x, image, pixel, length, first_channel, E: tl.constexpr):
    offsets, in_bounds = _get_pixel_offsets(image, pixel, length, first_channel, E)
    return tl.load(x + offsets, in_bounds, 0.0)


@triton.jit
def _get_state_offsets():
    return tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit
def _locate_chunk(chunks, E: tl.constexpr):
    """This program's index, and its image, direction and first channel."""
    blocks: tl.constexpr = (E + BLOCK - 1) // BLOCK
    sequence = tl.program_id(0) // chunks
    image = (sequence // (4 * blocks)).to(tl.int64)
    return tl.program_id(0).to(tl.int64), image, sequence // blocks % 4, sequence % blocks * BLOCK


@triton.jit
def _load_rates(A_log, k, first_channel, E: tl.constexpr, N: tl.constexpr):
    """The rates by which a step's decay is exp2(dt * rates)."""
    return -LOG2_E * tl.exp(_load_block(A_log + k * E * N, E, N, first_channel, 0))


@triton.jit
def _project_chunk(
    u, W_x, W_dt, b_dt, dy, terms, height, width, chunks, steps, E: tl.constexpr, R: tl.constexpr, N: tl.constexpr
):
    """Write the terms of this program's chunk. `dy` is None in the forward pass."""
    _, image, k, first_channel = _locate_chunk(chunks, E)
    length = height * width
    lanes = tl.arange(0, BLOCK)
    W_x += k * (R + 2 * N) * E
    for t in tl.range(0, steps, BLOCK, num_stages=1):
        step = tl.program_id(0) % chunks * steps + t + lanes
        index = tl.where(k < 2, step, length - 1 - step)
        pixel = tl.where(k % 2 == 0, index, index % height * width + index // height)
        pixel = tl.where(step < length, pixel, length)
        r = tl.zeros((BLOCK, BLOCK), tl.float32)
        b, c = r, r
        for e in tl.range(0, E, BLOCK, num_stages=1):
            x = _load_pixels(u, image, pixel, length, e, E)
            r += _dot_float32(x, tl.trans(_load_block(W_x, R, E, 0, e)))
            b += _dot_float32(x, tl.trans(_load_block(W_x + R * E, N, E, 0, e)))
            c += _dot_float32(x, tl.trans(_load_block(W_x + (R + N) * E, N, E, 0, e)))
        bias = tl.load(b_dt + k * E + first_channel + lanes, first_channel + lanes < E, 0.0)
        dt = _softplus(_dot_float32(r, tl.trans(_load_block(W_dt + k * E * R, E, R, first_channel, 0))) + bias[None, :])
        rows = terms + (t + lanes[:, None]) * (FORWARD if dy is None else BACKWARD) + lanes[None, :]
        tl.store(rows + DT, tl.where(step[:, None] < length, dt, 0.0))
        tl.store(rows + U, _load_pixels(u, image, pixel, length, first_channel, E))
        tl.store(rows + B, b)
        tl.store(rows + C, c)
        if dy is not None:
            tl.store(rows + DY, _load_pixels(dy, image, pixel, length, first_channel, E))
    tl.debug_barrier()  # The scan reads what other threads have written.


@triton.jit
def _advance_state(h, row, rates):
    """The state after the step whose terms are at `row`, and that step's decay."""
    dt = tl.load(row + DT)
    decay = tl.exp2(dt[:, None] * rates)
    return decay * h + (dt * tl.load(row + U))[:, None] * tl.load(row + B)[None, :], decay


@kernel
def reduce_chunks(
    u, W_x, W_dt, b_dt, A_log, terms, summaries, height, width, chunks, steps,
    E: tl.constexpr, R: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Summarise each chunk as its total decay, and the state that it reaches from zero."""
    chunk, _, k, first_channel = _locate_chunk(chunks, E)
    terms += chunk * steps * FORWARD
    _project_chunk(u, W_x, W_dt, b_dt, None, terms, height, width, chunks, steps, E, R, N)
    rates = _load_rates(A_log, k, first_channel, E, N)
    h = tl.zeros((BLOCK, BLOCK), tl.float32)
    dt_sum = tl.zeros((BLOCK,), tl.float32)
    for t in range(0, steps, SPAN):
        for i in tl.static_range(SPAN):
            row = terms + t * FORWARD + i * FORWARD + tl.arange(0, BLOCK)
            h = _advance_state(h, row, rates)[0]
            dt_sum += tl.load(row + DT)
    summary = summaries + chunk * 2 * STATE + _get_state_offsets()
    tl.store(summary, tl.exp2(dt_sum[:, None] * rates))
    tl.store(summary + STATE, h)


@kernel
def carry_over_chunks(summaries, initial_states, chunks, REVERSE: tl.constexpr):
    """From the summaries of one sequence, compute each chunk's initial state."""
    base = tl.program_id(0).to(tl.int64) * chunks
    offsets = tl.arange(0, STATE)
    h = tl.zeros((STATE,), tl.float32)
    for completed in range(0, chunks, PREFETCH_CHUNKS):
        loaded = ()
        for i in tl.static_range(PREFETCH_CHUNKS):
            chunk = base + (chunks - 1 - completed - i if REVERSE else completed + i)
            summary = summaries + chunk * 2 * STATE + offsets
            # A vector comparison: Triton 3.9's interpreter broadcasts a scalar one as int32, which is not a valid mask.
            in_bounds = tl.full((STATE,), completed + i, tl.int32) < chunks
            loaded += ((chunk, in_bounds, tl.load(summary, in_bounds, 0.0), tl.load(summary + STATE, in_bounds, 0.0)),)
        for i in tl.static_range(PREFETCH_CHUNKS):
            chunk, in_bounds, decay, contribution = loaded[i]
            tl.store(initial_states + chunk * STATE + offsets, h, in_bounds)
            h = decay * h + contribution


@kernel
def replay_chunks(A_log, terms, initial_states, outputs, chunks, steps, E: tl.constexpr, N: tl.constexpr):
    """Scan each chunk from its initial state, and write h @ C for each step."""
    chunk, _, k, first_channel = _locate_chunk(chunks, E)
    terms += chunk * steps * FORWARD
    outputs += chunk * steps * BLOCK
    rates = _load_rates(A_log, k, first_channel, E, N)
    h = tl.load(initial_states + chunk * STATE + _get_state_offsets())
    for t in range(0, steps, SPAN):
        ys = ()
        for i in tl.static_range(SPAN):
            row = terms + t * FORWARD + i * FORWARD + tl.arange(0, BLOCK)
            h = _advance_state(h, row, rates)[0]
            ys += (tl.sum(h * tl.load(row + C)[None, :], 1),)
        for i in tl.static_range(SPAN):  # Stores come last, since the compiler will not move a load above one.
            tl.store(outputs + t * BLOCK + i * BLOCK + tl.arange(0, BLOCK), ys[i])


@triton.jit
def _locate_pixels(length):
    """This program's image, pixels and first channel."""
    tiles = tl.cdiv(length, PIXELS)
    pixel = tl.program_id(0) % tiles * PIXELS + tl.arange(0, PIXELS)
    return (tl.program_id(0) // tiles).to(tl.int64), pixel, tl.program_id(1) * BLOCK


@triton.jit
def _get_step_indices(image, k, first_channel, pixel, height, width, padded, E: tl.constexpr):
    """The indices of these pixels in direction `k`, counting the steps of all sequences, as a column."""
    index = tl.where(k % 2 == 0, pixel, pixel % width * height + pixel // width)
    step = tl.where(k < 2, index, height * width - 1 - index)
    return ((image * 4 + k) * ((E + BLOCK - 1) // BLOCK) + first_channel // BLOCK) * padded + step[:, None]


@kernel
def merge_outputs(u, D, outputs, y, height, width, chunks, steps, E: tl.constexpr):
    """Sum the four directions at each pixel, in a fixed order so that results are deterministic."""
    length = height * width
    image, pixel, first_channel = _locate_pixels(length)
    lanes = tl.arange(0, BLOCK)[None, :]
    offsets, in_bounds = _get_pixel_offsets(image, pixel, length, first_channel, E)
    x = tl.load(u + offsets, in_bounds, 0.0)
    total = tl.zeros((PIXELS, BLOCK), tl.float32)
    for k in tl.static_range(4):
        step = _get_step_indices(image, k, first_channel, pixel, height, width, chunks * steps, E)
        total += tl.load(outputs + step * BLOCK + lanes, in_bounds, 0.0)
        total += x * tl.load(D + k * E + first_channel + lanes, first_channel + lanes < E, 0.0)
    tl.store(y + offsets, total, in_bounds)


@kernel
def reduce_chunks_backward(
    u, W_x, W_dt, b_dt, A_log, dy, initial_states, terms, checkpoints, summaries, height, width, chunks, steps,
    E: tl.constexpr, R: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Summarise each chunk as its total decay, and the gradient that its own outputs send to its start.

    The same pass saves the state before every span.
    """
    chunk, _, k, first_channel = _locate_chunk(chunks, E)
    terms += chunk * steps * BACKWARD
    checkpoints += chunk * (steps // SPAN) * STATE
    _project_chunk(u, W_x, W_dt, b_dt, dy, terms, height, width, chunks, steps, E, R, N)
    rates = _load_rates(A_log, k, first_channel, E, N)
    h = tl.load(initial_states + chunk * STATE + _get_state_offsets())
    dh = tl.zeros((BLOCK, BLOCK), tl.float32)
    total_decay = dh + 1
    for t in range(0, steps, SPAN):
        tl.store(checkpoints + t // SPAN * STATE + _get_state_offsets(), h)
        for i in tl.static_range(SPAN):
            row = terms + t * BACKWARD + i * BACKWARD + tl.arange(0, BLOCK)
            h, decay = _advance_state(h, row, rates)
            total_decay *= decay
            dh += total_decay * tl.load(row + DY)[:, None] * tl.load(row + C)[None, :]
    summary = summaries + chunk * 2 * STATE + _get_state_offsets()
    tl.store(summary, total_decay)
    tl.store(summary + STATE, dh)


@kernel
def replay_chunks_backward(
    A_log, terms, checkpoints, final_gradients, gradients, dA_log, chunks, steps, E: tl.constexpr, N: tl.constexpr
):
    """Scan each chunk backward from the gradient at its end, and write the gradients of its terms and of A_log."""
    chunk, _, k, first_channel = _locate_chunk(chunks, E)
    terms += chunk * steps * BACKWARD
    gradients += chunk * steps * GRADIENTS
    checkpoints += chunk * (steps // SPAN) * STATE
    rates = _load_rates(A_log, k, first_channel, E, N)
    A = rates / LOG2_E
    dh = tl.load(final_gradients + chunk * STATE + _get_state_offsets())
    dA = tl.zeros((BLOCK, BLOCK), tl.float32)
    for completed in range(0, steps, SPAN):
        t = steps - SPAN - completed
        rows = terms + t * BACKWARD + tl.arange(0, BLOCK)
        hs = (tl.load(checkpoints + t // SPAN * STATE + _get_state_offsets()),)
        for i in tl.static_range(SPAN):
            hs += (_advance_state(hs[i], rows + i * BACKWARD, rates)[0],)
        for i in tl.static_range(SPAN - 1, -1, -1):
            row = rows + i * BACKWARD
            dt, x, dy = tl.load(row + DT), tl.load(row + U), tl.load(row + DY)
            dh += dy[:, None] * tl.load(row + C)[None, :]
            d_input = tl.sum(dh * tl.load(row + B)[None, :], 1)
            db = tl.sum(dh * (dt * x)[:, None], 0)
            dh *= tl.exp2(dt[:, None] * rates)
            d_exponent = dh * hs[i]
            dA += d_exponent * dt[:, None]
            out = gradients + t * GRADIENTS + i * GRADIENTS + tl.arange(0, BLOCK)
            tl.store(out + DT, tl.sum(d_exponent * A, 1) + d_input * x)
            tl.store(out + U, d_input * dt)
            tl.store(out + B, db)
            tl.store(out + C, tl.sum(hs[i + 1] * dy[:, None], 0))
    tl.store(dA_log + chunk * STATE + _get_state_offsets(), dA * A)


@kernel
def merge_gradients(
    u, W_x, W_dt, D, dy, terms, gradients, du, partial_sums, height, width, chunks, steps,
    E: tl.constexpr, R: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Take the terms' gradients back through softplus and the projections, and sum the directions into `du`.

    Each tile of pixels writes its partial sum of the weights' gradients: the rows of W_x, W_dt.T, b_dt and D.
    """
    length = height * width
    image, pixel, first_channel = _locate_pixels(length)
    lanes = tl.arange(0, BLOCK)[None, :]
    valid_pixels = pixel[:, None] < length
    offsets, in_bounds = _get_pixel_offsets(image, pixel, length, first_channel, E)
    x, dy_block = tl.load(u + offsets, in_bounds, 0.0), tl.load(dy + offsets, in_bounds, 0.0)
    dD = tl.sum(x * dy_block, 0, keep_dims=True)
    dx = tl.zeros((PIXELS, BLOCK), tl.float32)
    for k in tl.range(4, num_stages=1):
        weights = W_x + k * (R + 2 * N) * E
        r = tl.zeros((PIXELS, BLOCK), tl.float32)
        dr, db, dc, d_raw_block = r, r, r, r
        for e in tl.range(0, E, BLOCK, num_stages=1):  # r, B and C are shared by all blocks of channels.
            step = _get_step_indices(image, k, e, pixel, height, width, chunks * steps, E)
            row = gradients + step * GRADIENTS + lanes
            dt = tl.load(terms + step * BACKWARD + DT + lanes, valid_pixels, 0.0)
            d_raw = tl.load(row + DT, valid_pixels, 0.0) * _softplus_derivative(dt)
            r += _dot_float32(_load_pixels(u, image, pixel, length, e, E), tl.trans(_load_block(weights, R, E, 0, e)))
            dr += _dot_float32(d_raw, _load_block(W_dt + k * E * R, E, R, e, 0))
            db += tl.load(row + B, valid_pixels, 0.0)
            dc += tl.load(row + C, valid_pixels, 0.0)
            if e == first_channel:
                d_raw_block = d_raw
                dx += tl.load(row + U, valid_pixels, 0.0)
        partial_sum = partial_sums + (tl.program_id(0).to(tl.int64) * 4 + k) * (2 * R + 2 * N + 2) * E
        _store_block(partial_sum + (R + 2 * N) * E, R, E, first_channel, _dot_float32(tl.trans(r), d_raw_block))
        last_rows, valid_channels = partial_sum + (2 * R + 2 * N) * E + first_channel + lanes, first_channel + lanes < E
        tl.store(last_rows, tl.sum(d_raw_block, 0, keep_dims=True), valid_channels)
        tl.store(last_rows + E, dD, valid_channels)
        dx += dy_block * tl.load(D + k * E + first_channel + lanes, valid_channels, 0.0)
        dx += _backpropagate_projection(dr, x, weights, partial_sum, first_channel, R, E)
        dx += _backpropagate_projection(db, x, weights + R * E, partial_sum + R * E, first_channel, N, E)
        dx += _backpropagate_projection(dc, x, weights + (R + N) * E, partial_sum + (R + N) * E, first_channel, N, E)
    tl.store(du + offsets, dx, in_bounds)


@triton.jit
def _backpropagate_projection(gradient, x, weights, partial_sum, first_channel, rows: tl.constexpr, E: tl.constexpr):
    """Given the gradient of x @ weights.T, store that of the weights and return that of x."""
    _store_block(partial_sum, rows, E, first_channel, _dot_float32(tl.trans(gradient), x))
    return _dot_float32(gradient, _load_block(weights, rows, E, 0, first_channel))
