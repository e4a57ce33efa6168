"""The Triton kernels of bi-directional attention.

A program holds all the latents of one head, and loops over one part of the tokens, reading each once for both
directions. With a single part it writes the latents' results itself; otherwise they go to float32 parts, joined in a
fixed order. Without `v_latents` only the latents are updated.
"""

# mypy: ignore-errors
import triton
import triton.language as tl

from foveal.ops.triton_tiles import LOG2E, dot, load_rows, store_rows

FLOOR = tl.constexpr(-1e38)  # A finite first maximum, because -inf would turn a run of padding into NaN.
_SIZES = ["heads", "latents", "tokens", "span"]


@triton.jit
def _real(mask, sample, n, tokens):
    real = n < tokens
    if mask is not None:
        real &= tl.load(mask + sample * tokens + n, mask=real, other=0) != 0
    return real


@triton.jit
def _over_latents(scores, valid):
    """Each token's weights before they are normalised, and the factor that does so."""
    scores = tl.where(valid[None, :], scores, float("-inf"))
    weights = tl.exp2(scores - tl.max(scores, 1)[:, None])
    return weights, 1 / tl.sum(weights, 1)


@triton.jit(do_not_specialize=_SIZES)
def forward(
    r_latents, v_latents, r_tokens, v_tokens, mask, to_latents, to_tokens, log_sums, parts,
    scale, heads, latents, tokens, span, width,
    LATENTS: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    index, part = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    sample, head, m = index // heads, index % heads, tl.arange(0, LATENTS)
    valid = m < latents
    r_lat = load_rows(r_latents, sample, head, m, valid, width, WIDTH)
    if v_latents is not None:
        v_lat = load_rows(v_latents, sample, head, m, valid, width, WIDTH)
    row_max, row_sum = tl.full([LATENTS], FLOOR, tl.float32), tl.full([LATENTS], 0, tl.float32)
    update = tl.full([LATENTS, WIDTH], 0, tl.float32)

    first = tl.program_id(1) * span
    for start in range(first, tl.minimum(first + span, tokens), TILE):
        n = start + tl.arange(0, TILE)
        real = _real(mask, sample, n, tokens)
        r_tok = load_rows(r_tokens, sample, head, n, real, width, WIDTH)
        v_tok = load_rows(v_tokens, sample, head, n, real, width, WIDTH)
        scores = dot(r_lat, tl.trans(r_tok), None, PRECISION) * (scale * LOG2E)
        scores = tl.where(real[None, :], scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        update = dot(weights, v_tok, update * rescale[:, None], PRECISION)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
        if v_latents is not None:
            # A second matmul is cheaper than a transpose, or than a softmax across warps.
            probs, factor = _over_latents(dot(r_tok, tl.trans(r_lat), None, PRECISION) * (scale * LOG2E), valid)
            token_update = dot(probs, v_lat, None, PRECISION) * tl.where(real, factor, 0.0)[:, None]
            store_rows(to_tokens, sample, head, n, n < tokens, width, token_update)

    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    update /= row_sum[:, None]
    tl.store(log_sums + (index * tl.num_programs(1) + part) * latents + m, row_max + tl.log2(row_sum), mask=valid)
    if tl.num_programs(1) == 1:
        store_rows(to_latents, sample, head, m, valid, width, update)
    else:
        store_rows(parts, index, part, m, valid, width, update)


@triton.jit(do_not_specialize=["heads", "latents", "count"])
def join(parts, log_sums, to_latents, log_sum, heads, latents, count, width, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """Each part's softmax was normalised by itself. Weigh it by its fraction of the whole denominator."""
    index, m = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    valid = m < latents
    row_max, row_sum = tl.full([ROWS], FLOOR, tl.float32), tl.full([ROWS], 0, tl.float32)
    update = tl.full([ROWS, WIDTH], 0, tl.float32)
    for part in tl.range(count, num_stages=4):
        part_log_sum = tl.load(log_sums + (index * count + part) * latents + m, mask=valid, other=0.0)
        new_max = tl.maximum(row_max, part_log_sum)
        weight, rescale = tl.exp2(part_log_sum - new_max), tl.exp2(row_max - new_max)
        update = update * rescale[:, None] + load_rows(parts, index, part, m, valid, width, WIDTH) * weight[:, None]
        row_max, row_sum = new_max, row_sum * rescale + weight
    store_rows(to_latents, index // heads, index % heads, m, valid, width, update / row_sum[:, None])
    tl.store(log_sum + index * latents + m, row_max + tl.log2(row_sum), mask=valid)


@triton.jit(do_not_specialize=_SIZES)
def backward(
    r_latents, v_latents, r_tokens, v_tokens, mask, to_latents, log_sum, g_latents, g_tokens,
    dr_latents, dv_latents, dr_tokens, dv_tokens, dr_parts, dv_parts, scale, heads, latents, tokens, span, width,
    LATENTS: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Every matrix here has a row for each token."""
    index, part = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    sample, head, m = index // heads, index % heads, tl.arange(0, LATENTS)
    valid = m < latents
    r_lat = load_rows(r_latents, sample, head, m, valid, width, WIDTH)
    g_lat = load_rows(g_latents, sample, head, m, valid, width, WIDTH)
    mean = tl.sum(g_lat.to(tl.float32) * load_rows(to_latents, sample, head, m, valid, width, WIDTH).to(tl.float32), 1)
    shift = tl.load(log_sum + index * latents + m, mask=valid, other=float("inf"))
    dr_lat = tl.full([LATENTS, WIDTH], 0, tl.float32)
    if v_latents is not None:
        v_lat = load_rows(v_latents, sample, head, m, valid, width, WIDTH)
        dv_lat = tl.full([LATENTS, WIDTH], 0, tl.float32)

    first = tl.program_id(1) * span
    for start in range(first, tl.minimum(first + span, tokens), TILE):
        n = start + tl.arange(0, TILE)
        real = _real(mask, sample, n, tokens)
        r_tok = load_rows(r_tokens, sample, head, n, real, width, WIDTH)
        v_tok = load_rows(v_tokens, sample, head, n, real, width, WIDTH)
        scores = dot(r_tok, tl.trans(r_lat), None, PRECISION) * (scale * LOG2E)
        weights = tl.exp2(tl.where(real[:, None], scores - shift[None, :], float("-inf")))
        store_rows(dv_tokens, sample, head, n, n < tokens, width, dot(weights, g_lat, None, PRECISION))
        d_scores = weights * (dot(v_tok, tl.trans(g_lat), None, PRECISION) - mean[None, :])
        if v_latents is not None:
            g_tok = load_rows(g_tokens, sample, head, n, real, width, WIDTH)
            probs, factor = _over_latents(scores, valid)
            probs *= factor[:, None]
            d_probs = dot(g_tok, tl.trans(v_lat), None, PRECISION)
            d_scores += probs * (d_probs - tl.sum(probs * d_probs, 1)[:, None])
            dv_lat = dot(tl.trans(probs.to(g_tok.dtype)), g_tok, dv_lat, PRECISION)
        rounded = d_scores.to(r_tok.dtype)
        store_rows(dr_tokens, sample, head, n, n < tokens, width, dot(rounded, r_lat, None, PRECISION) * scale)
        dr_lat = dot(tl.trans(rounded), r_tok, dr_lat, PRECISION)

    if tl.num_programs(1) == 1:
        store_rows(dr_latents, sample, head, m, valid, width, dr_lat * scale)
        if v_latents is not None:
            store_rows(dv_latents, sample, head, m, valid, width, dv_lat)
    else:
        store_rows(dr_parts, index, part, m, valid, width, dr_lat * scale)
        if v_latents is not None:
            store_rows(dv_parts, index, part, m, valid, width, dv_lat)
