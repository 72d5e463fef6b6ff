"""The four operations of `base.Backend` in Triton, one program for each row. The formulas are `csrc/row_math.h`'s.

Triton compiles a kernel anew for each alignment of its arguments, and the order of a sum may follow. So it is told
nothing about most of them: few variants are compiled, the self-check sees each, and a row's bits follow from the row.
Every comparison is written so that a NaN passes through it. The loops use `while`, since with NumPy 2.4 the
interpreter of older releases takes no `range`.
"""

import triton
import triton.language as tl

from replacements._ops.backends import base

BLOCK = tl.constexpr(2048)
WARPS = 8
_SMALLEST_GAP = tl.constexpr(base.SMALLEST_GAP)
_LOWEST = tl.constexpr(-3.4028234663852886e38)
_ACTIVATION = ["bias", "has_bias", "targets", "first_column", "capped"]
_ROWS = ["data", "size", "starts", "targets", "vocabulary"]


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Triton has none for every target. Near 0, where the exponential would cancel, this is a continued fraction."""
    square = x * x
    near = x * (945.0 + square * (105.0 + square)) / (945.0 + square * (420.0 + 15.0 * square))
    decay = tl.exp(-2.0 * tl.abs(x))
    far = (1.0 - decay) / (1.0 + decay)
    return tl.where(tl.abs(x) < 0.5, near, tl.where(x < 0, -far, far))


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    whole = 1.0 + x
    return tl.where(whole == 1.0, x, tl.log(whole) * (x / (whole - 1.0)))


@triton.jit
def _bounded(gap: tl.tensor) -> tl.tensor:
    return tl.where(gap < _SMALLEST_GAP, _SMALLEST_GAP, gap)


@triton.jit
def _weight(gap: tl.tensor) -> tl.tensor:
    return tl.where(gap <= _SMALLEST_GAP, 0.0, tl.exp(gap))


@triton.jit
def _scores(
    row: tl.tensor,
    bias: tl.tensor,
    has_bias: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    inner: tl.tensor,
    capped: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Those of the columns `at`, with their slopes."""
    products = tl.load(row + at, mask=inside, other=0.0).to(tl.float32)
    if has_bias != 0:
        products += tl.load(bias + at, mask=inside, other=0.0)
    scores, slopes = products * inner, tl.full([BLOCK], 1.0, tl.float32)
    if capped != 0:
        scores = _tanh(scores)
        slopes = 1.0 - scores * scores
    return scores, slopes


@triton.jit
def _gradient(scores: tl.tensor, is_target: tl.tensor, known: tl.tensor, outer: tl.tensor) -> tl.tensor:
    """Before the slope. `known` points at the row's (peak, log_mass, constant, per_log_p, target)."""
    log_p = _bounded((scores - tl.load(known)) * outer - tl.load(known + 1))
    return tl.where(is_target, tl.load(known + 4), _weight(log_p) * (tl.load(known + 2) + tl.load(known + 3) * log_p))


@triton.jit(do_not_specialize=[*_ACTIVATION, "sums", "direction", "hidden_size"])
def fold(
    products: tl.tensor,
    columns: tl.tensor,
    bias: tl.tensor,
    has_bias: tl.tensor,
    targets: tl.tensor,
    first_column: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    capped: tl.tensor,
    sums: tl.tensor,
    direction: tl.tensor,
    hidden_size: tl.tensor,
    gain: tl.tensor,
) -> None:
    """A negative `hidden_size` says that there is no direction."""
    number = tl.program_id(0).to(tl.int64)
    row, own = products + number * columns, sums + number * 4
    target = tl.load(targets + number) - first_column
    old_peak, old_mass, old_moment = tl.load(own), tl.load(own + 1), tl.load(own + 2)

    peaks, at_target = tl.full([BLOCK], _LOWEST, tl.float32), tl.zeros([BLOCK], tl.float32)
    first = 0
    while first < columns:
        at, first = first + tl.arange(0, BLOCK), first + BLOCK
        scores, slopes = _scores(row, bias, has_bias, at, at < columns, inner, capped)
        peaks = tl.where((at < columns) & (at != target) & (scores > peaks), scores, peaks)
        at_target = tl.where(at == target, scores, at_target)
    peak = tl.maximum(old_peak, tl.max(peaks, 0))

    masses, moments = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    first = 0
    while first < columns:
        at, first = first + tl.arange(0, BLOCK), first + BLOCK
        scores, slopes = _scores(row, bias, has_bias, at, at < columns, inner, capped)
        gaps = tl.where((at < columns) & (at != target), _bounded((scores - peak) * outer), _SMALLEST_GAP)
        weights = _weight(gaps)
        masses += weights
        moments += weights * gaps
        if hidden_size >= 0:
            tl.store(row + at, (gain * slopes * weights).to(products.dtype.element_ty), mask=at < columns)

    shift = _bounded((old_peak - peak) * outer)
    decay = _weight(shift)
    mass = decay * old_mass + tl.sum(masses, 0)
    moment = decay * (old_moment + old_mass * shift) + tl.sum(moments, 0)
    target_score = tl.sum(at_target, 0)
    tl.debug_barrier()  # Every warp has read the old sums.
    tl.store(own, peak)
    tl.store(own + 1, mass)
    tl.store(own + 2, moment)
    if (target >= 0) & (target < columns):
        tl.store(own + 3, target_score)
    first = 0
    while first < hidden_size:
        at, first = first + tl.arange(0, BLOCK), first + BLOCK
        entries = direction + number * hidden_size + at
        tl.store(entries, tl.load(entries, mask=at < hidden_size) * decay, mask=at < hidden_size)


@triton.jit(do_not_specialize=[*_ACTIVATION, "gradients"])
def differentiate(
    products: tl.tensor,
    columns: tl.tensor,
    bias: tl.tensor,
    has_bias: tl.tensor,
    targets: tl.tensor,
    first_column: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    capped: tl.tensor,
    gradients: tl.tensor,
) -> None:
    number = tl.program_id(0).to(tl.int64)
    row, target = products + number * columns, tl.load(targets + number) - first_column
    first = 0
    while first < columns:
        at, first = first + tl.arange(0, BLOCK), first + BLOCK
        scores, slopes = _scores(row, bias, has_bias, at, at < columns, inner, capped)
        result = slopes * _gradient(scores, at == target, gradients + number * 5, outer)
        tl.store(row + at, result.to(products.dtype.element_ty), mask=at < columns)


@triton.jit(do_not_specialize=[*_ROWS, "results"])
def score_rows(
    data: tl.tensor,
    size: tl.tensor,
    starts: tl.tensor,
    targets: tl.tensor,
    vocabulary: tl.tensor,
    scale: tl.tensor,
    results: tl.tensor,
) -> None:
    """An online softmax. Here the peak takes in the target, though the mass does not."""
    number = tl.program_id(0).to(tl.int64)
    start, target = tl.load(starts + number), tl.load(targets + number)
    valid = (start >= 0) & (start <= size - vocabulary) & (target >= 0) & (target < vocabulary)
    target_score = tl.load(data + tl.where(valid, start + target, 0)).to(tl.float32)
    peak = tl.where(target_score > _LOWEST, target_score, _LOWEST)
    masses, moments = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    first = 0
    while first < vocabulary:
        at, first = first + tl.arange(0, BLOCK), first + BLOCK
        counted = (at < tl.where(valid, vocabulary, 0)) & (at != target)
        scores = tl.load(data + start + at, mask=counted, other=0.0).to(tl.float32)
        new_peak = tl.max(tl.where(counted & (scores > peak), scores, peak), 0)
        shift = _bounded((peak - new_peak) * scale)
        gaps = tl.where(counted, _bounded((scores - new_peak) * scale), _SMALLEST_GAP)
        decay, weights = _weight(shift), _weight(gaps)
        moments = decay * (moments + masses * shift) + weights * gaps
        masses = decay * masses + weights
        peak = new_peak

    mass, target_gap = tl.sum(masses, 0), (target_score - peak) * scale
    target_weight = _weight(_bounded(target_gap))
    # The peak's weight is exactly 1, so this is the whole mass less 1, with nothing cancelled.
    excess = tl.where(target_gap == 0, mass, (mass - 1.0) + target_weight)
    log_mass = _log1p(excess)
    moment = tl.sum(moments, 0) + target_weight * _bounded(target_gap)
    if valid:
        own = results + number * 4
        tl.store(own, target_gap - log_mass)
        tl.store(own + 1, log_mass - moment / (1.0 + excess))
        tl.store(own + 2, peak)
        tl.store(own + 3, log_mass)


@triton.jit(do_not_specialize=[*_ROWS, "gradients", "into", "into_rows", "places"])
def differentiate_rows(
    data: tl.tensor,
    size: tl.tensor,
    starts: tl.tensor,
    targets: tl.tensor,
    vocabulary: tl.tensor,
    scale: tl.tensor,
    gradients: tl.tensor,
    into: tl.tensor,
    into_rows: tl.tensor,
    places: tl.tensor,
) -> None:
    number = tl.program_id(0).to(tl.int64)
    start, target, place = tl.load(starts + number), tl.load(targets + number), tl.load(places + number)
    valid = (start >= 0) & (start <= size - vocabulary) & (target >= 0) & (target < vocabulary)
    valid = valid & (place >= 0) & (place < into_rows)
    first = 0
    while first < vocabulary:
        at, first = first + tl.arange(0, BLOCK), first + BLOCK
        inside = at < tl.where(valid, vocabulary, 0)
        scores = tl.load(data + start + at, mask=inside, other=0.0).to(tl.float32)
        result = _gradient(scores, at == target, gradients + number * 5, scale)
        tl.store(into + place * vocabulary + at, result.to(into.dtype.element_ty), mask=inside)
