"""One remedy for each operator that commonly fails. These never decide an origin; they only follow one."""

from lightning_gradwatch.records.events import Origin

_EPSILON = "add a small epsilon to the divisor, or leave out the cases where it is 0."
_AWAY_FROM_ZERO = "clamp its input to a small positive minimum."
_INSIDE_UNIT = "clamp its input to just inside -1 and 1."
_MASKED_ROW = "make sure that the mask leaves at least one position open in every row."
_NO_LABELS = "skip batches in which every label is ignored, or use reduction='sum' and divide by at least 1."
_NO_SPREAD = "compute it from at least two values, as (var + epsilon).sqrt()."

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
    "normalize": "pass an `eps` that the dtype can hold, such as 1e-4 for float16.",
}
# A word in the reason that says more than the operator's name does. `None` means that we know no remedy.
_BY_REASON: dict[str, str | None] = {
    "does not fit float16": "scale the inputs down, or use bfloat16, which has the range of float32.",
    "before the step began": None,
    "the constant": None,
}
_OVERFLOW_HAS_A_REMEDY = ("exp",)


def hint_for(origin: Origin) -> str | None:
    if origin.phase == "input":
        return "clean or drop that sample in the dataset. A missing label must be selected away before any arithmetic."
    if origin.phase == "optimizer":
        if "float16" in origin.reason and "bfloat16" not in origin.reason:
            return "use precision='16-mixed' or bfloat16. In pure float16 an epsilon of 1e-8 rounds to 0."
        if origin.reason.startswith("its state"):
            return "clip the gradients, and look for an outlier in the data: a huge gradient overflows when squared."
        return "lower the learning rate, or clip the gradients."
    for words, hint in _BY_REASON.items():
        if words in origin.reason:
            return hint
    if "does not fit" in origin.reason and origin.op not in _OVERFLOW_HAS_A_REMEDY:
        return None
    if origin.op in ("cross_entropy", "nll_loss") and "a mask" in origin.reason:
        return "make sure that no label points at a class that the mask shuts out."
    return _BY_OPERATOR.get(origin.op)
