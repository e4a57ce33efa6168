"""The Triton kernels of `decayed_attention`: tiled attention with a running maximum, and a factor on each logit.

A program owns some rows of one head and loops over the other side in tiles. Backward is one pass that owns queries and
then one that owns keys, so nothing is added atomically and results repeat exactly.
"""

# mypy: ignore-errors
import triton
import triton.language as tl

from foveal.ops.triton_tiles import LOG2E, dot, load_rows, store_rows

_SIZES = ["heads", "queries", "keys", "causal"]


@triton.jit
def _locate(lengths, heads, rows, keys, ROWS: tl.constexpr, LAST_FIRST: tl.constexpr):
    """The flat (sample, head) index, the sample, the head, the program's first row, and the number of real keys."""
    blocks = (rows + ROWS - 1) // ROWS
    index, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    if LAST_FIRST:  # Late queries read the most keys, and the longest jobs should start first.
        block = blocks - 1 - block
    length = keys
    if lengths is not None:
        length = tl.minimum(tl.maximum(tl.load(lengths + index // heads), 0), keys).to(tl.int32)
    return index, index // heads, index % heads, block * ROWS, length


@triton.jit
def _visible_keys(position, length, causal):
    """How many keys the query at `position` reads."""
    return tl.where(causal != 0, tl.minimum(position + 1, length), length)


@triton.jit
def _decay_factor(own, other):
    gap = own[:, None] - other[None, :]
    return gap, tl.exp2(tl.abs(gap) * -LOG2E)


@triton.jit
def _decay_grad(gap, d_log_factor):
    """Each row's gradient with respect to its cumulative decay. Where two are equal it is 0, as for torch's `abs`."""
    return tl.sum(tl.where(gap > 0, -d_log_factor, tl.where(gap < 0, d_log_factor, 0.0)), 1) * (1 / LOG2E)


@triton.jit(do_not_specialize=_SIZES)
def forward(
    Q, K, V, cum_decay, lengths, out, log_sum, scale, heads, queries, keys, causal, width,
    ROWS: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    index, sample, head, first, length = _locate(lengths, heads, queries, keys, ROWS, True)
    m, earlier = first + tl.arange(0, ROWS), keys - queries
    valid, visible = m < queries, _visible_keys(earlier + m, length, causal)
    q = load_rows(Q, sample, head, m, valid, width, WIDTH)
    if cum_decay is not None:
        q_decay = tl.load(cum_decay + index * keys + earlier + m, mask=valid, other=0.0)
    row_max, row_sum = tl.full([ROWS], float("-inf"), tl.float32), tl.full([ROWS], 0, tl.float32)
    result = tl.full([ROWS, WIDTH], 0, tl.float32)

    for start in range(0, _visible_keys(earlier + first + ROWS - 1, length, causal), TILE):
        n = start + tl.arange(0, TILE)
        k = load_rows(K, sample, head, n, n < length, width, WIDTH)
        v = load_rows(V, sample, head, n, n < length, width, WIDTH)
        logits = dot(q, tl.trans(k), None, PRECISION) * (scale * LOG2E)
        if cum_decay is not None:
            _gap, factor = _decay_factor(q_decay, tl.load(cum_decay + index * keys + n, mask=n < length, other=0.0))
            logits *= factor
        logits = tl.where(n[None, :] < visible[:, None], logits, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        weights, rescale = tl.exp2(logits - new_max[:, None]), tl.exp2(row_max - new_max)
        result = dot(weights, v, result * rescale[:, None], PRECISION)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)

    store_rows(out, sample, head, m, valid, width, result / row_sum[:, None])
    tl.store(log_sum + index * queries + m, row_max + tl.log2(row_sum), mask=valid)


@triton.jit(do_not_specialize=_SIZES)
def backward_queries(
    Q, K, V, cum_decay, lengths, out, log_sum, grad, means, dQ, d_cum_decay, scale, heads, queries, keys, causal, width,
    ROWS: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Also stores, for the keys' pass, each query's mean weight gradient and its part of `d_cum_decay`."""
    index, sample, head, first, length = _locate(lengths, heads, queries, keys, ROWS, True)
    m, earlier = first + tl.arange(0, ROWS), keys - queries
    valid, visible = m < queries, _visible_keys(earlier + m, length, causal)
    q, g = load_rows(Q, sample, head, m, valid, width, WIDTH), load_rows(grad, sample, head, m, valid, width, WIDTH)
    mean = tl.sum(g.to(tl.float32) * load_rows(out, sample, head, m, valid, width, WIDTH).to(tl.float32), 1)
    tl.store(means + index * queries + m, mean, mask=valid)
    shift = tl.load(log_sum + index * queries + m, mask=valid, other=float("inf"))
    dq = tl.full([ROWS, WIDTH], 0, tl.float32)
    if cum_decay is not None:
        q_decay, d_q_decay = (
            tl.load(cum_decay + index * keys + earlier + m, mask=valid, other=0.0),
            tl.full([ROWS], 0, tl.float32),
        )

    for start in range(0, _visible_keys(earlier + first + ROWS - 1, length, causal), TILE):
        n = start + tl.arange(0, TILE)
        k = load_rows(K, sample, head, n, n < length, width, WIDTH)
        v = load_rows(V, sample, head, n, n < length, width, WIDTH)
        logits = dot(q, tl.trans(k), None, PRECISION) * (scale * LOG2E)
        if cum_decay is not None:
            gap, factor = _decay_factor(q_decay, tl.load(cum_decay + index * keys + n, mask=n < length, other=0.0))
            logits *= factor
        weights = tl.exp2(tl.where(n[None, :] < visible[:, None], logits - shift[:, None], float("-inf")))
        d_logits = weights * (dot(g, tl.trans(v), None, PRECISION) - mean[:, None])
        if cum_decay is not None:
            d_q_decay += _decay_grad(gap, d_logits * logits)
            d_logits *= factor
        dq = dot(d_logits, k, dq, PRECISION)

    store_rows(dQ, sample, head, m, valid, width, dq * scale)
    if cum_decay is not None:
        tl.store(d_cum_decay + index * keys + earlier + m, d_q_decay, mask=valid)


@triton.jit(do_not_specialize=_SIZES)
def backward_keys(
    Q, K, V, cum_decay, lengths, log_sum, grad, means, dK, dV, d_cum_decay, scale, heads, queries, keys, causal, width,
    ROWS: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Every matrix here has a row for each key."""
    index, sample, head, first, length = _locate(lengths, heads, keys, keys, ROWS, False)
    n, earlier = first + tl.arange(0, ROWS), keys - queries
    real = n < length
    k, v = load_rows(K, sample, head, n, real, width, WIDTH), load_rows(V, sample, head, n, real, width, WIDTH)
    dk, dv = tl.full([ROWS, WIDTH], 0, tl.float32), tl.full([ROWS, WIDTH], 0, tl.float32)
    if cum_decay is not None:
        k_decay = tl.load(cum_decay + index * keys + n, mask=real, other=0.0)
        d_k_decay = tl.load(d_cum_decay + index * keys + n, mask=(n >= earlier) & (n < keys), other=0.0)
    first_query = tl.where(real, tl.where(causal != 0, n - earlier, 0), queries)  # The first query that reads each key.

    for start in range(tl.where(causal != 0, tl.maximum(first - earlier, 0), 0), queries, TILE):
        m = start + tl.arange(0, TILE)
        valid = m < queries
        q, g = load_rows(Q, sample, head, m, valid, width, WIDTH), load_rows(grad, sample, head, m, valid, width, WIDTH)
        shift = tl.load(log_sum + index * queries + m, mask=valid, other=float("inf"))
        mean = tl.load(means + index * queries + m, mask=valid, other=0.0)
        logits = dot(k, tl.trans(q), None, PRECISION) * (scale * LOG2E)
        if cum_decay is not None:
            gap, factor = _decay_factor(k_decay, tl.load(cum_decay + index * keys + earlier + m, mask=valid, other=0.0))
            logits *= factor
        seen = (m[None, :] >= first_query[:, None]) & valid[None, :]
        weights = tl.exp2(tl.where(seen, logits - shift[None, :], float("-inf")))
        dv = dot(weights, g, dv, PRECISION)
        d_logits = weights * (dot(v, tl.trans(g), None, PRECISION) - mean[None, :])
        if cum_decay is not None:
            d_k_decay += _decay_grad(gap, d_logits * logits)
            d_logits *= factor
        dk = dot(d_logits, q, dk, PRECISION)

    store_rows(dK, sample, head, n, n < keys, width, dk * scale)
    store_rows(dV, sample, head, n, n < keys, width, dv)
    if cum_decay is not None:
        tl.store(d_cum_decay + index * keys + n, d_k_decay, mask=n < keys)
