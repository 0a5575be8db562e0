"""Remedies, chosen by what is known of a failure. They never decide an origin; they only follow one."""

from lightning_gradwatch.guard.bad_step import BadStep
from lightning_gradwatch.origin.reasons import Cause
from lightning_gradwatch.origin.search import ReplayResult
from lightning_gradwatch.origin.tracer import Trace

_EPSILON = "add a small epsilon to the divisor, or leave out the cases where it is 0."
_AWAY_FROM_ZERO = "clamp its input to a small positive minimum."
_INSIDE_UNIT = "clamp its input to just inside -1 and 1."
_MASKED_ROW = "make sure that the mask leaves at least one position open in every row."
_NO_LABELS = "skip batches in which every label is ignored, or use reduction='sum' and divide by at least 1."
_NO_SPREAD = "compute it from at least two values, as (var + epsilon).sqrt()."
_FAST_PATH = "turn off the kernel that attention takes in eval mode: torch.backends.mha.set_fastpath_enabled(False)."

_BY_OPERATOR = {
    "sqrt": "keep its input above 0, with a small epsilon or a clamp inside the square root.",
    "rsqrt": "add a small epsilon to its input.",
    "log": _AWAY_FROM_ZERO + " After a softmax or a sigmoid, use log_softmax or logsigmoid.",
    "log2": _AWAY_FROM_ZERO,
    "log10": _AWAY_FROM_ZERO,
    "log1p": "clamp its input to just above -1.",
    "exp": "clamp its input, or use a stable form such as softplus or logsumexp.",
    "div": _EPSILON,
    "reciprocal": _EPSILON,
    "pow": "a fractional or negative power needs a base above 0, so clamp the base.",
    "acos": _INSIDE_UNIT,
    "asin": _INSIDE_UNIT,
    "atanh": _INSIDE_UNIT,
    "logit": "pass `eps`, which keeps its input away from 0 and 1.",
    "softmax": _MASKED_ROW,
    "log_softmax": _MASKED_ROW,
    "logsumexp": _MASKED_ROW,
    "cross_entropy": _NO_LABELS,
    "nll_loss": _NO_LABELS,
    "ctc_loss": "drop samples whose input is shorter than their target, or pass zero_infinity=True.",
    "mean": "check that the selection is not empty before you average it.",
    "std": _NO_SPREAD,
    "var": "compute it from at least two values, or pass correction=0.",
    "norm": "add a small epsilon under the root, as (x.square().sum() + epsilon).sqrt().",
    "_transformer_encoder_layer_fwd": _FAST_PATH,
    "_native_multi_head_attention": _FAST_PATH,
    "normalize": "pass an `eps` that the dtype can hold, such as 1e-4 for float16.",
}
_OVERFLOW_HAS_A_REMEDY = ("exp",)


def hint_for(step_facts: BadStep, result: ReplayResult) -> str | None:
    phase = result.origin and result.origin.phase
    if step_facts.rate < 0 and phase not in ("input", "transfer", "setup"):
        return "keep the learning rate above 0. A schedule that is shorter than the run can take it below."
    if any(nonfinite.part == "checkpoint" for nonfinite in step_facts.nonfinite):
        return "update that state only from finite values, or keep it in a buffer, which is put back after a bad step."
    if step_facts.too_large and not step_facts.nonfinite:
        return "clip the gradients, and look for an outlier in the data."
    if phase == "setup" and result.trace is None:
        return "resume from an earlier checkpoint, or load only the weights of this one and start a new optimizer."
    if phase == "optimizer":
        return _optimizer_hint(step_facts)
    return result.trace and trace_hint(result.trace)


def trace_hint(trace: Trace) -> str | None:
    op, cause = trace.origin.op, trace.source.reason.cause
    if trace.origin.phase == "setup":
        return "initialise it. A tensor from torch.empty keeps what was in its memory, unless a checkpoint fills it."
    if cause is Cause.INPUT:
        return "clean or drop that sample in the dataset. A missing label must be selected away before any arithmetic."
    if cause is Cause.CARRIED:
        return "look at the code that updates it, and at the batch before this one. Skipping does not repair it."
    if cause is Cause.OVERFLOW and trace.source.dtype == "float16":
        return "scale the inputs down, or use bfloat16, which has the range of float32."
    if cause is Cause.MASK and op in ("cross_entropy", "nll_loss"):
        return "make sure that no label points at a class that the mask shuts out."
    if cause in (Cause.UNDEFINED, Cause.MASK) or (cause is Cause.OVERFLOW and op in _OVERFLOW_HAS_A_REMEDY):
        return _BY_OPERATOR.get(op)
    return None


def _optimizer_hint(step_facts: BadStep) -> str | None:
    state = [nonfinite for nonfinite in step_facts.nonfinite if nonfinite.part == "optimizer"]
    spoiled = state or [nonfinite for nonfinite in step_facts.nonfinite if nonfinite.part == "weight"]
    if spoiled[0].dtype == "float16":
        return "use precision='16-mixed' or bfloat16. In pure float16 an epsilon of 1e-8 rounds to 0."
    if step_facts.past.trend is not None and step_facts.past.trend.shape == "climbing" and not state:
        return "lower the learning rate, or clip the gradients."
    if not any(nonfinite.infinite for nonfinite in spoiled):
        return "give the optimizer an epsilon above 0. NaN without an overflow is what a zero gradient over 0 gives."
    if state:
        return "clip the gradients, and look for an outlier in the data: a huge gradient overflows when squared."
    return "check the learning rate and the optimizer's epsilon: the update was too large for the weights' dtype."
