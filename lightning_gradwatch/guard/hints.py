"""Remedies, chosen by what is known of a failure. They never decide an origin; they only follow one."""

from lightning_gradwatch.guard.bad_step import BadStep
from lightning_gradwatch.origin.lineage import Operand
from lightning_gradwatch.origin.reasons import Cause
from lightning_gradwatch.origin.search import ReplayResult

_EPSILON = "add a small epsilon to the divisor, or leave out the cases where it is 0."
_AWAY_FROM_ZERO = "clamp its input to a small positive minimum."
_INSIDE_UNIT = "clamp its input to just inside -1 and 1."
_MASKED_ROW = "make sure that the mask leaves at least one position open in every row."
_MEND = "mend or drop that sample in the data set."
_CLIP = "clip the gradients, and look for an outlier in the data."
_FAST_PATH = "turn off the kernel that attention takes in eval mode: torch.backends.mha.set_fastpath_enabled(False)."

# How to keep an operator's argument where it has a finite value and derivative.
_GUARDS = {
    "sqrt": "keep its input above 0, with a small epsilon or a clamp inside the square root.",
    "rsqrt": "add a small epsilon to its input.",
    "log": _AWAY_FROM_ZERO,
    "log2": _AWAY_FROM_ZERO,
    "log10": _AWAY_FROM_ZERO,
    "log1p": "clamp its input to just above -1.",
    "exp": "clamp its input, or use a stable form such as softplus or logsumexp.",
    "div": _EPSILON,
    "reciprocal": _EPSILON,
    "pow": "clamp the base to a small positive minimum, as a fractional or negative power needs.",
    "acos": _INSIDE_UNIT,
    "asin": _INSIDE_UNIT,
    "atanh": _INSIDE_UNIT,
    "logit": "pass `eps`, which keeps its input away from 0 and 1.",
    "logdet": "take the second result of torch.linalg.slogdet, which allows a negative determinant, though not 0.",
    "kl_divergence": "give the second distribution a little probability wherever the first has any.",
    "ctc_loss": "drop samples whose input is shorter than their target, or pass zero_infinity=True.",
    "norm": "add a small epsilon under the root, as (x.square().sum() + epsilon).sqrt().",
    "_transformer_encoder_layer_fwd": _FAST_PATH,
    "_native_multi_head_attention": _FAST_PATH,
    "normalize": "pass an `eps` that the dtype can hold, such as 1e-4 for float16.",
}
# A logarithm of these underflows where the fused function does not.
_FUSED_LOGARITHMS = {"softmax": "log_softmax", "sigmoid": "logsigmoid"}
_WITH_A_MASK = {
    "softmax": _MASKED_ROW,
    "log_softmax": _MASKED_ROW,
    "logsumexp": _MASKED_ROW,
    "cross_entropy": "make sure that no label points at a class that the mask shuts out.",
    "nll_loss": "make sure that no label points at a class that the mask shuts out.",
    "_transformer_encoder_layer_fwd": _FAST_PATH,
    "_native_multi_head_attention": _FAST_PATH,
}
_BY_CAUSE = {
    Cause.INPUT: "clean or drop that sample in the data set. Select a missing label away before any arithmetic.",
    Cause.NUMPY: "run the NumPy code that made the array under np.errstate(all='raise'), which stops at its line.",
    Cause.CARRIED: "look at the code that updates it, and at the batch before this one. Skipping does not repair it.",
    Cause.SMOOTHING: "set label_smoothing=0. Any smoothing of your own must leave out the masked classes.",
    Cause.EMPTY: "check that the selection is not empty before you average it.",
    Cause.ALL_IGNORED: "skip batches in which every label is ignored, or use reduction='sum' and divide by at least 1.",
    Cause.SINGLE_VALUE: "pass correction=0, or give it two values or more. drop_last=True drops a last batch of one.",
}


def hint_for(step_facts: BadStep, result: ReplayResult) -> str | None:
    phase = result.origin and result.origin.phase
    if step_facts.has_nan_rate and step_facts.nonfinite:
        return "mend the schedule, which has set the learning rate to NaN. It may be shorter than the run."
    if step_facts.rate < 0 and phase not in ("input", "transfer", "setup"):
        return "keep the learning rate above 0. A schedule that is shorter than the run can take it below."
    if any(nonfinite.part == "checkpoint" for nonfinite in step_facts.nonfinite):
        return "update that state only from finite values, or keep it in a buffer, which is put back after a bad step."
    if step_facts.too_large and not step_facts.nonfinite:
        return _CLIP
    if phase == "setup" and result.trace is None:
        return "resume from an earlier checkpoint, or load only the weights of this one and start a new optimizer."
    if phase == "optimizer":
        return _optimizer_hint(step_facts)
    if blames_the_rate(step_facts, result):
        return "lower the learning rate."
    return origin_hint(result)


def blames_the_rate(step_facts: BadStep, result: ReplayResult) -> bool:
    """For an overflow in a run that was diverging, which a wider dtype would only put off."""
    trend = step_facts.past.trend
    return (
        trend is not None
        and trend.shape == "climbing"
        and result.cause is Cause.OVERFLOW
        and not result.suspects.guilty
    )


def origin_hint(result: ReplayResult) -> str | None:
    """The remedy that the replay alone supports."""
    if result.trace is None:
        return None
    op, source = result.trace.origin.op, result.trace.source
    if source.reason.cause is Cause.WEIGHT and source.gave == "-inf":
        return "give the forbidden entries a large finite value, such as -1e4."
    if result.trace.origin.phase == "setup":
        return "initialise it. A tensor from torch.empty keeps what was in its memory, unless a checkpoint fills it."
    match source.reason.cause:
        case Cause.OVERFLOW if source.dtype == "float16" and result.trace.passes_in_float32 is not False:
            mend = f"{_MEND} If it is legitimate, " * bool(result.suspects.guilty)
            return f"{mend}use bfloat16, which has the range of float32, or compute this part in float32."
        case Cause.OVERFLOW if op == "exp":
            return _GUARDS[op]
        case Cause.OVERFLOW if result.suspects.guilty:
            return _MEND
        case Cause.MASK | Cause.UNDEFINED if op == "mul" and source.gave == "NaN":  # 0 times an infinity
            lowest = f"torch.finfo(torch.{source.dtype}).min"
            return (
                f"mask with a value that is finite in this dtype, such as {lowest}, since 0 times an infinity is NaN."
            )
        case Cause.MASK:
            return _WITH_A_MASK.get(op, "replace the mask's infinities by 0 before this line, as with masked_fill.")
        case Cause.UNDEFINED if result.trace.passes_in_float32:
            guard = f" Or {_GUARDS[op]}" if op in _GUARDS else ""
            return f"compute this line and its inputs in float32: 16 bits have rounded a value off.{guard}"
        case Cause.UNDEFINED:
            return _operand_hint(op, source.operand)
    return _BY_CAUSE.get(source.reason.cause)


def _operand_hint(op: str, operand: Operand | None) -> str | None:
    """Data is to be mended, and anything else to be kept in range."""
    guard = _GUARDS.get(op)
    if operand is None:
        return guard
    if operand.ancestry.is_data:
        mend = f"look at {operand.ancestry.spell_batch()} of such samples, and mend or drop them in the data set."
        return f"{mend} If they are legitimate, {guard}" if guard else mend
    if op == "log" and (fused := _FUSED_LOGARITHMS.get(operand.ancestry.maker)):
        return f"use {fused} in place of {operand.ancestry.maker} and log, which does not underflow."
    return guard


def _optimizer_hint(step_facts: BadStep) -> str | None:
    state = [nonfinite for nonfinite in step_facts.nonfinite if nonfinite.part == "optimizer"]
    spoiled = state or [nonfinite for nonfinite in step_facts.nonfinite if nonfinite.part == "weight"]
    if spoiled[0].dtype == "float16":
        return "use precision='16-mixed' or bfloat16. In pure float16 an epsilon of 1e-8 rounds to 0."
    if not any(nonfinite.infinite for nonfinite in spoiled):
        return "give the optimizer an epsilon above 0. NaN without an overflow is what a zero gradient over 0 gives."
    if state:
        return _CLIP
    return "lower the learning rate: the update was too large for the weights' dtype."
