"""What the Triton kernels share. Importing this imports Triton, so only they do.

A strided tensor reaches a kernel as a tuple: its pointer, then the strides of all but its last axis, which has stride
1.
"""

# mypy: ignore-errors
import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)  # The hardware's exponential has base 2, and so have the saved log-sums.


@triton.jit
def load_rows(x, sample, head, rows, real, width, WIDTH: tl.constexpr):
    """Rows of one head, with zeros in place of those that are not `real`, which are never read."""
    columns = tl.arange(0, WIDTH)[None, :]
    where = x[0] + sample * x[1] + head * x[2] + rows.to(tl.int64)[:, None] * x[3] + columns
    return tl.load(where, mask=real[:, None] & (columns < width), other=0.0)


@triton.jit
def store_rows(x, sample, head, rows, real, width, values):
    columns = tl.arange(0, values.shape[1])[None, :]
    where = x[0] + sample * x[1] + head * x[2] + rows.to(tl.int64)[:, None] * x[3] + columns
    tl.store(where, values.to(where.dtype.element_ty), mask=real[:, None] & (columns < width))


@triton.jit
def dot(a, b, total, PRECISION: tl.constexpr):
    """a @ b in the dtype of b, accumulated in float32 onto `total`, which may be None."""
    a = a.to(b.dtype)
    if PRECISION == "ieee":  # Only in the interpreter, which would multiply the bits of bfloat16 as integers.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)
