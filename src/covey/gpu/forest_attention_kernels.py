"""Flash attention (Dao 2023) over the blocks that a `Schedule` lists, and its gradient.

Each kernel has its loop twice: for the visits in which every key is seen, and for those that need a mask. Products take
the inputs' type and give fp32, and all else is fp32. Exponents are to the base 2, which is what the chip computes.
"""
# fmt: off

import triton
import triton.language as tl

from covey.gpu.scores import NEVER

LOG2_E = tl.constexpr(1.4426950408889634)
_COUNTS = ["count", "past", "key_heads", "group"]  # no value of these is worth compiling for


@triton.jit
def _task(tasks: tl.tensor, order: tl.tensor, heads: int) -> tuple[tl.tensor, ...]:
    """This program's task, its block and its head. Heads that read the same keys run side by side."""
    task = tl.load(order + tl.program_id(0) // heads)
    return task, tl.load(tasks + 4 * task), (tl.program_id(0) % heads).to(tl.int64)


@triton.jit
def _visits(tasks: tl.tensor, visits: tl.tensor, task: tl.tensor, MASKED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Where a loop's visits start and stop, and the first block.

    A loop reads each block's number one turn early. Read in its own turn, it would take up a stage of the pipeline.
    """
    start = tl.load(tasks + 4 * task + 1 + MASKED)
    return start, tl.load(tasks + 4 * task + 2 + MASKED), tl.load(visits + start)


@triton.jit
def _load(
    x: tl.tensor, start: tl.tensor, stride: int, count: int,
    ROWS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, MAY_END: tl.constexpr,
) -> tl.tensor:
    """[ROWS, WIDTH] of one head, with zeros past its size and past the last of `count` tokens."""
    rows = tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    places = x + start.to(tl.int64) * stride + (rows * stride + columns)
    if MAY_END:
        block = tl.load(places, (rows < count - start) & (columns < SIZE), 0.0)
    elif SIZE < WIDTH:
        block = tl.load(places, columns < SIZE, 0.0)
    else:
        block = tl.load(places)
    return block


@triton.jit
def _store(
    x: tl.tensor, block: tl.tensor, start: tl.tensor, head: tl.tensor, count: int, heads: int, SIZE: tl.constexpr
) -> None:
    """Into a dense [count, heads, SIZE]."""
    rows = tl.arange(0, block.shape[0])[:, None]
    columns = tl.arange(0, block.shape[1])[None, :]
    places = x + (start.to(tl.int64) * heads + head) * SIZE + (rows * heads * SIZE + columns)
    tl.store(places, block.to(x.dtype.element_ty), (rows < count - start) & (columns < SIZE))


@triton.jit
def _scores(
    a: tl.tensor, b: tl.tensor, scale: float, cap: float, CAPPED: tl.constexpr, PRECISION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The exponents, as a block and a positive factor. Left apart, that costs nothing beside a subtraction."""
    scores = tl.dot(a, tl.trans(b), input_precision=PRECISION)
    factor = scale * LOG2_E
    if CAPPED:
        scores = 1 - 2 / (1 + tl.exp2(scores * (2 * factor / cap)))  # tanh
        factor = cap * LOG2_E
    return scores, factor


@triton.jit
def _sees(query: tl.tensor, first: tl.tensor, key: tl.tensor, end: tl.tensor) -> tl.tensor:
    return (first <= key) & (key <= query) & (query < end)


@triton.jit
def _d_scores(
    weights: tl.tensor, d_weights: tl.tensor, mean: tl.tensor, scores: tl.tensor, CAPPED: tl.constexpr
) -> tl.tensor:
    """Back through the softmax and the cap. mean: of d_weights under the weights, which is d_out . out."""
    d_scores = weights * (d_weights - mean)
    if CAPPED:
        d_scores *= 1 - scores * scores
    return d_scores


@triton.jit(do_not_specialize=_COUNTS)
def forward_kernel(
    query: tl.tensor, query_stride: int, query_head_stride: int,
    key: tl.tensor, key_stride: int, key_head_stride: int,
    value: tl.tensor, value_stride: int, value_head_stride: int,
    sinks: tl.tensor, out: tl.tensor, log_sums: tl.tensor,
    ends: tl.tensor, firsts: tl.tensor, tasks: tl.tensor, order: tl.tensor, visits: tl.tensor,
    count: int, past: int, key_heads: int, group: int, scale: float, cap: float,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, VALUE_SIZE: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, CAPPED: tl.constexpr, PRECISION: tl.constexpr,
) -> None:
    heads = key_heads * group
    task, block, head = _task(tasks, order, heads)
    start = block * QUERIES
    rows = start + tl.arange(0, QUERIES)
    key += head // group * key_head_stride
    value += head // group * value_head_stride
    q = _load(query + head * query_head_stride, start, query_stride, count, QUERIES, SIZE, WIDTH, True)
    first = tl.load(firsts + rows, rows < count, 0)

    # The sums start from the sink, a key whose value is zero. With none, a query with no finite score ends as 0 / 0,
    # so the fault shows.
    top = tl.full([QUERIES], NEVER, tl.float32)
    if sinks is not None:
        top = tl.maximum(top, tl.load(sinks + head) * LOG2_E, propagate_nan=tl.PropagateNan.ALL)
    total = tl.where((top == NEVER) & (rows < count), 0.0, 1.0)
    mixed = tl.zeros([QUERIES, VALUE_WIDTH], tl.float32)
    for MASKED in tl.static_range(2):
        first_visit, stop, coming = _visits(tasks, visits, task, MASKED)
        for visit in range(first_visit, stop):
            at = coming * KEYS
            coming = tl.load(visits + visit + 1)
            k = _load(key, at, key_stride, past + count, KEYS, SIZE, WIDTH, MASKED)
            v = _load(value, at, value_stride, past + count, KEYS, VALUE_SIZE, VALUE_WIDTH, MASKED)
            scores, factor = _scores(q, k, scale, cap, CAPPED, PRECISION)
            if MASKED:
                keys = at + tl.arange(0, KEYS)
                end = tl.load(ends + keys, keys < past + count, 0)
                seen = _sees(past + rows[:, None], first[:, None], keys[None, :], end[None, :])
                scores = tl.where(seen, scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1) * factor)
            weights = tl.exp2(scores * factor - new_top[:, None])
            shrink = tl.exp2(top - new_top)
            total = total * shrink + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(v.dtype), v, mixed * shrink[:, None], input_precision=PRECISION)
            top = new_top
    _store(out, mixed / total[:, None], start, head, count, heads, VALUE_SIZE)
    tl.store(log_sums + head * count + rows, (top + tl.log2(total)) / LOG2_E, rows < count)


@triton.jit(do_not_specialize=_COUNTS)
def query_gradient_kernel(
    query: tl.tensor, query_stride: int, query_head_stride: int,
    key: tl.tensor, key_stride: int, key_head_stride: int,
    value: tl.tensor, value_stride: int, value_head_stride: int,
    d_out: tl.tensor, d_out_stride: int, d_out_head_stride: int,
    out: tl.tensor, log_sums: tl.tensor, means: tl.tensor, d_query: tl.tensor,
    ends: tl.tensor, firsts: tl.tensor, tasks: tl.tensor, order: tl.tensor, visits: tl.tensor,
    count: int, past: int, key_heads: int, group: int, scale: float, cap: float,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, VALUE_SIZE: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, CAPPED: tl.constexpr, PRECISION: tl.constexpr,
) -> None:
    """It also writes `means`, which the keys' gradient reads."""
    heads = key_heads * group
    task, block, head = _task(tasks, order, heads)
    start = block * QUERIES
    rows = start + tl.arange(0, QUERIES)
    key += head // group * key_head_stride
    value += head // group * value_head_stride
    q = _load(query + head * query_head_stride, start, query_stride, count, QUERIES, SIZE, WIDTH, True)
    d_o = _load(d_out + head * d_out_head_stride, start, d_out_stride, count, QUERIES, VALUE_SIZE, VALUE_WIDTH, True)
    o = _load(out + head * VALUE_SIZE, start, heads * VALUE_SIZE, count, QUERIES, VALUE_SIZE, VALUE_WIDTH, True)
    mean = tl.sum(d_o.to(tl.float32) * o.to(tl.float32), 1)
    tl.store(means + head * count + rows, mean, rows < count)
    log_sum = tl.load(log_sums + head * count + rows, rows < count, 0.0) * LOG2_E
    first = tl.load(firsts + rows, rows < count, 0)

    d_q = tl.zeros([QUERIES, WIDTH], tl.float32)
    for MASKED in tl.static_range(2):
        first_visit, stop, coming = _visits(tasks, visits, task, MASKED)
        for visit in range(first_visit, stop):
            at = coming * KEYS
            coming = tl.load(visits + visit + 1)
            k = _load(key, at, key_stride, past + count, KEYS, SIZE, WIDTH, MASKED)
            v = _load(value, at, value_stride, past + count, KEYS, VALUE_SIZE, VALUE_WIDTH, MASKED)
            scores, factor = _scores(q, k, scale, cap, CAPPED, PRECISION)
            weights = tl.exp2(scores * factor - log_sum[:, None])
            if MASKED:
                keys = at + tl.arange(0, KEYS)
                end = tl.load(ends + keys, keys < past + count, 0)
                weights = tl.where(_sees(past + rows[:, None], first[:, None], keys[None, :], end[None, :]), weights, 0)
            d_weights = tl.dot(d_o, tl.trans(v), input_precision=PRECISION)
            d_scores = _d_scores(weights, d_weights, mean[:, None], scores, CAPPED)
            d_q = tl.dot(d_scores.to(k.dtype), k, d_q, input_precision=PRECISION)
    _store(d_query, d_q * scale, start, head, count, heads, SIZE)


@triton.jit(do_not_specialize=_COUNTS)
def key_gradient_kernel(
    query: tl.tensor, query_stride: int, query_head_stride: int,
    key: tl.tensor, key_stride: int, key_head_stride: int,
    value: tl.tensor, value_stride: int, value_head_stride: int,
    d_out: tl.tensor, d_out_stride: int, d_out_head_stride: int,
    log_sums: tl.tensor, means: tl.tensor, d_keys: tl.tensor, d_values: tl.tensor,
    ends: tl.tensor, firsts: tl.tensor, tasks: tl.tensor, order: tl.tensor, visits: tl.tensor,
    count: int, past: int, key_heads: int, group: int, scale: float, cap: float,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, VALUE_SIZE: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, CAPPED: tl.constexpr, PRECISION: tl.constexpr,
) -> None:
    """Each task's share for a block of keys and values, over the heads that read them. Scores are [keys, queries]."""
    task, block, key_head = _task(tasks, order, key_heads)
    start = block * KEYS
    keys = start + tl.arange(0, KEYS)
    k = _load(key + key_head * key_head_stride, start, key_stride, past + count, KEYS, SIZE, WIDTH, True)
    value += key_head * value_head_stride
    v = _load(value, start, value_stride, past + count, KEYS, VALUE_SIZE, VALUE_WIDTH, True)
    end = tl.load(ends + keys, keys < past + count, 0)

    d_k = tl.zeros([KEYS, WIDTH], tl.float32)
    d_v = tl.zeros([KEYS, VALUE_WIDTH], tl.float32)
    for MASKED in tl.static_range(2):
        first_visit, stop, coming = _visits(tasks, visits, task, MASKED)
        for step in range(0, (stop - first_visit) * group):  # one loop, so that loads run ahead across heads too
            at = coming * QUERIES
            coming = tl.load(visits + first_visit + (step + 1) // group)
            head = key_head * group + step % group
            rows = at + tl.arange(0, QUERIES)
            q = _load(query + head * query_head_stride, at, query_stride, count, QUERIES, SIZE, WIDTH, MASKED)
            of_head = d_out + head * d_out_head_stride
            d_o = _load(of_head, at, d_out_stride, count, QUERIES, VALUE_SIZE, VALUE_WIDTH, MASKED)
            log_sum = tl.load(log_sums + head * count + rows, rows < count, 0.0) * LOG2_E
            mean = tl.load(means + head * count + rows, rows < count, 0.0)
            scores, factor = _scores(k, q, scale, cap, CAPPED, PRECISION)
            weights = tl.exp2(scores * factor - log_sum[None, :])
            if MASKED:
                first = tl.load(firsts + rows, rows < count, 0)
                weights = tl.where(_sees(past + rows[None, :], first[None, :], keys[:, None], end[:, None]), weights, 0)
            d_v = tl.dot(weights.to(d_o.dtype), d_o, d_v, input_precision=PRECISION)
            d_weights = tl.dot(v, tl.trans(d_o), input_precision=PRECISION)
            d_scores = _d_scores(weights, d_weights, mean[None, :], scores, CAPPED)
            d_k = tl.dot(d_scores.to(q.dtype), q, d_k, input_precision=PRECISION)
    _store(d_keys, d_k * scale, task * KEYS, key_head, (task + 1) * KEYS, key_heads, SIZE)
    _store(d_values, d_v, task * KEYS, key_head, (task + 1) * KEYS, key_heads, VALUE_SIZE)


@triton.jit(do_not_specialize=["count", "key_heads"])
def sum_kernel(
    shares: tl.tensor, out: tl.tensor, edges: tl.tensor, count: int, key_heads: int,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    """The shares of each block's tasks, added in a fixed order. Atomic adds would not repeat to the bit."""
    block = tl.program_id(0) // key_heads
    head = tl.program_id(0) % key_heads
    last = tl.load(edges + block + 1)
    total = tl.zeros([KEYS, WIDTH], tl.float32)
    for task in range(tl.load(edges + block), last):
        start = tl.cast(task * KEYS, tl.int32)
        total += _load(shares + head * SIZE, start, key_heads * SIZE, last * KEYS, KEYS, SIZE, WIDTH, False)
    _store(out, total, block * KEYS, head, count, key_heads, SIZE)
