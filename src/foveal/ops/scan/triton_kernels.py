"""The Triton kernels of the selective scan.

A program holds the states of a strip of channels in registers, and scans one segment of one sample's tokens, a group
at a time. A group is read and written as tiles with a column for each token. With too few samples to fill the GPU
there are several segments, and `summarise` first finds what each does to a state that passes through.
"""

# mypy: ignore-errors
# ruff: noqa: RUF005 (Triton cannot unpack into a tuple)
import triton
import triton.language as tl

from foveal.ops.triton_tiles import LOG2E

GROUP = tl.constexpr(8)  # Tokens whose states fit in the backward kernel's registers.


@triton.jit
def _locate(A, channels, STATES: tl.constexpr, STRIP: tl.constexpr, PADDED: tl.constexpr):
    """The program's sample, channels and states; their offsets in an (E, N) matrix; and their base-2 decay rates."""
    strips = (channels + STRIP - 1) // STRIP
    e, n = tl.program_id(0) % strips * STRIP + tl.arange(0, STRIP), tl.arange(0, PADDED)
    offsets, inside = e[:, None] * STATES + n[None, :], (e < channels)[:, None] & (n < STATES)[None, :]
    rates = tl.load(A + offsets, mask=inside, other=0.0) * LOG2E
    return (tl.program_id(0) // strips).to(tl.int64), e, n, offsets, inside, rates


@triton.jit
def _load(x, sample, t, length, rows, count):
    where = x[0] + sample * x[1] + t[None, :] * x[2] + rows[:, None]
    return tl.load(where, mask=(rows < count)[:, None] & (t < length)[None, :], other=0.0).to(tl.float32)


@triton.jit
def _store(x, index, t, length, rows, count, tile):
    where = x + (index * length + t[None, :]) * count + rows[:, None]
    tl.store(where, tile.to(x.dtype.element_ty), mask=(rows < count)[:, None] & (t < length)[None, :])


@triton.jit
def _columns(tile):
    """The tile's eight columns as a tuple, since Triton cannot index a tile."""
    even, odd = tl.split(tl.reshape(tile, [tile.shape[0], 2, 2, 2]))
    c04, c26 = tl.split(even)
    c15, c37 = tl.split(odd)
    c0, c4 = tl.split(c04)
    c1, c5 = tl.split(c15)
    c2, c6 = tl.split(c26)
    c3, c7 = tl.split(c37)
    return c0, c1, c2, c3, c4, c5, c6, c7


@triton.jit
def _tile(c):
    even, odd = tl.join(tl.join(c[0], c[4]), tl.join(c[2], c[6])), tl.join(tl.join(c[1], c[5]), tl.join(c[3], c[7]))
    return tl.reshape(tl.join(even, odd), [c[0].shape[0], GROUP])


@triton.jit
def _steps(delta, sample, t, length, e, channels, scale, SOFTPLUS: tl.constexpr):
    """The steps and their derivatives in delta. Past the end a step is 0, which leaves the state as it is."""
    x = _load(delta, sample, t, length, e, channels)
    slope = 1.0
    if SOFTPLUS:
        z = tl.exp2(tl.abs(x) * -LOG2E)
        slope = tl.where(x >= 0, scale, scale * z) / (1 + z)
        # log(1 + z) as 2 atanh(s), since 1 + z would round away the digits of a small step.
        s = z / (2 + z)
        q = s * s
        series = 2 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9 + q * (2 / 11 + q * (2 / 13))))))
        x = tl.where((t < length)[None, :], (tl.maximum(x, 0.0) + s * series) * scale, 0.0)
    return x, slope


@triton.jit
def _skip_segment(h, added, elapsed, part, rates, e, offsets, inside, channels, STATES: tl.constexpr):
    """Carry a state, or its gradient, through a segment that has been summarised."""
    steps = tl.load(elapsed + part * channels + e, mask=e < channels, other=0.0)
    gain = tl.load(added + part * channels * STATES + offsets, mask=inside, other=0.0)
    return h * tl.exp2(steps[:, None] * rates) + gain


@triton.jit(do_not_specialize=["length", "span"])
def summarise(
    x, delta, A, keys, added, elapsed, scale, length, span, channels,
    STATES: tl.constexpr, PADDED: tl.constexpr, STRIP: tl.constexpr, SOFTPLUS: tl.constexpr,
    BACKWARD: tl.constexpr,
):  # fmt: skip
    """Each segment's total step, and the state that it makes from zero, given u and B.

    Going backward, given y's gradient and C, it is the gradient that the segment sends to the state before it.
    """
    sample, e, n, offsets, inside, rates = _locate(A, channels, STATES, STRIP, PADDED)
    first = tl.program_id(1).to(tl.int64) * span
    h, total = tl.full(rates.shape, 0, tl.float32), tl.full(e.shape, 0, tl.float32)
    for offset in tl.range(0, tl.minimum(span, length - first), GROUP, num_stages=3):
        t = first + offset + tl.arange(0, GROUP)
        step, _slope = _steps(delta, sample, t, length, e, channels, scale, SOFTPLUS)
        value = _load(x, sample, t, length, e, channels)
        if not BACKWARD:
            value *= step
        steps, values, vectors = _columns(step), _columns(value), _columns(_load(keys, sample, t, length, n, STATES))
        for i in tl.static_range(GROUP):
            total += steps[i]
            if BACKWARD:
                h += tl.exp2(total[:, None] * rates) * values[i][:, None] * vectors[i][None, :]
            else:
                h = h * tl.exp2(steps[i][:, None] * rates) + values[i][:, None] * vectors[i][None, :]
    part = sample * tl.num_programs(1) + tl.program_id(1)
    tl.store(added + part * channels * STATES + offsets, h, mask=inside)
    tl.store(elapsed + part * channels + e, total, mask=e < channels)


@triton.jit(do_not_specialize=["length", "span", "has_state", "keep"])
def forward(
    u, delta, A, B, C, state, added, elapsed, y, last, chunk_states, has_state, keep, scale, length, span, channels,
    STATES: tl.constexpr, PADDED: tl.constexpr, STRIP: tl.constexpr, SOFTPLUS: tl.constexpr,
):  # fmt: skip
    sample, e, n, offsets, inside, rates = _locate(A, channels, STATES, STRIP, PADDED)
    segment, segments, size = tl.program_id(1), tl.num_programs(1), channels * STATES
    h = tl.load(state + sample * size + offsets, mask=inside & (has_state != 0), other=0.0)
    for earlier in range(segment):
        h = _skip_segment(h, added, elapsed, sample * segments + earlier, rates, e, offsets, inside, channels, STATES)

    first, groups = segment.to(tl.int64) * span, (length + GROUP - 1) // GROUP
    for offset in tl.range(0, tl.minimum(span, length - first), GROUP, num_stages=3):
        start = first + offset
        tl.store(chunk_states + (sample * groups + start // GROUP) * size + offsets, h, mask=inside & (keep != 0))
        t = start + tl.arange(0, GROUP)
        step, _slope = _steps(delta, sample, t, length, e, channels, scale, SOFTPLUS)
        steps, values = _columns(step), _columns(step * _load(u, sample, t, length, e, channels))
        keys = _columns(_load(B, sample, t, length, n, STATES))
        queries = _columns(_load(C, sample, t, length, n, STATES))
        outputs = ()
        for i in tl.static_range(GROUP):
            h = h * tl.exp2(steps[i][:, None] * rates) + values[i][:, None] * keys[i][None, :]
            outputs += (tl.sum(h * queries[i][None, :], 1),)
        _store(y, sample, t, length, e, channels, _tile(outputs))
    tl.store(last + sample * size + offsets, h, mask=inside & (segment == segments - 1))


@triton.jit(do_not_specialize=["length", "span", "has_state", "has_g_last"])
def backward(
    u, delta, A, B, C, chunk_states, g_y, g_last, added, elapsed, du, d_delta, dA, dB, dC, d_first, has_state,
    has_g_last, scale, length, span, channels,
    STATES: tl.constexpr, PADDED: tl.constexpr, STRIP: tl.constexpr, SOFTPLUS: tl.constexpr,
):  # fmt: skip
    """dA has a part for each segment, and dB and dC one for each strip. With no atomics, results repeat exactly."""
    sample, e, n, offsets, inside, rates = _locate(A, channels, STATES, STRIP, PADDED)
    segment, segments, size = tl.program_id(1), tl.num_programs(1), channels * STATES
    dh = tl.load(g_last + sample * size + offsets, mask=inside & (has_g_last != 0), other=0.0)
    for later in range(segments - 1 - segment):
        part = (sample + 1) * segments - 1 - later
        dh = _skip_segment(dh, added, elapsed, part, rates, e, offsets, inside, channels, STATES)

    first, groups = segment.to(tl.int64) * span, (length + GROUP - 1) // GROUP
    count = (tl.minimum(span, length - first) + GROUP - 1) // GROUP
    d_rates, program = tl.full(rates.shape, 0, tl.float32), tl.program_id(0).to(tl.int64)
    for done in tl.range(count, num_stages=2):
        start = first + (count - 1 - done) * GROUP
        h = tl.load(chunk_states + (sample * groups + start // GROUP) * size + offsets, mask=inside, other=0.0)
        t = start + tl.arange(0, GROUP)
        step, slope = _steps(delta, sample, t, length, e, channels, scale, SOFTPLUS)
        value = _load(u, sample, t, length, e, channels)
        steps, values = _columns(step), _columns(step * value)
        grads = _columns(_load(g_y, sample, t, length, e, channels))
        keys = _columns(_load(B, sample, t, length, n, STATES))
        queries = _columns(_load(C, sample, t, length, n, STATES))
        before, d_queries = (), ()
        for i in tl.static_range(GROUP):
            before += (h,)
            h = h * tl.exp2(steps[i][:, None] * rates) + values[i][:, None] * keys[i][None, :]
            d_queries += (tl.sum(h * grads[i][:, None], 0),)
        _store(dC, program, t, length, n, STATES, _tile(d_queries))

        d_values, d_exponents, d_keys = (), (), ()
        for i in tl.static_range(GROUP - 1, -1, -1):
            dh += grads[i][:, None] * queries[i][None, :]
            d_values = (tl.sum(dh * keys[i][None, :], 1),) + d_values
            d_keys = (tl.sum(dh * values[i][:, None], 0),) + d_keys
            dh *= tl.exp2(steps[i][:, None] * rates)
            d_exponent = dh * before[i]
            d_rates += d_exponent * steps[i][:, None]
            d_exponents = (tl.sum(d_exponent * rates, 1),) + d_exponents
        d_value = _tile(d_values)
        d_step = d_value * value + _tile(d_exponents) * (1 / LOG2E)
        _store(du, sample, t, length, e, channels, d_value * step)
        _store(d_delta, sample, t, length, e, channels, d_step * slope)
        _store(dB, program, t, length, n, STATES, _tile(d_keys))
    tl.store(dA + (sample * segments + segment) * size + offsets, d_rates, mask=inside)
    tl.store(d_first + sample * size + offsets, dh, mask=inside & (segment == 0) & (has_state != 0))
