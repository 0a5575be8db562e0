"""The names of sources, statistics and logged keys, for readers. A probe may give a statistic that is not here."""

SOURCES = ("grad", "weight", "act", "act_grad")
SOURCE_NOUNS = {"grad": "gradient", "weight": "weight", "act": "activation", "act_grad": "activation gradient"}

_MEASURES = {
    "l2": "L2 norm",
    "inf": "largest magnitude",
    "rms": "RMS",
    "mean": "mean",
    "std": "standard deviation",
    "abs_mean": "mean magnitude",
    "near_zero": "share near zero",
}
_SPECIAL = {
    "grad_l2_peak": ("grad", "highest gradient L2 norm between measured steps"),
    "weight_update_ratio": ("weight", "update norm / weight norm"),
    "act_dead": ("act", "share of dead units"),
    "act_saturated": ("act", "share of saturated values"),
    "attn_logit_max": ("act", "largest attention logit"),
    "term_value": ("term", "value of a loss term"),
    "term_grad_l2": ("term", "L2 norm of a loss term's gradient"),
    "term_cosine": ("term", "cosine between a term's gradient and the sum's"),
}
_TABLE = {
    f"{source}_{measure}": (source, f"{SOURCE_NOUNS[source]} {meaning}")
    for source in SOURCES
    for measure, meaning in _MEASURES.items()
} | _SPECIAL

STATS = tuple(_TABLE)
TERM_STATS = tuple(stat for stat in STATS if _TABLE[stat][0] == "term")
SHARES = frozenset({"act_dead", "act_saturated", *(f"{source}_near_zero" for source in SOURCES)})
SIGNED = frozenset(f"{source}_mean" for source in SOURCES) | {"attn_logit_max"}

# Per-layer facts for the diagnosis. They are stored like statistics, and never logged or listed.
FLAGS = "_flags"
LEARNING_RATE = "_learning_rate"
LONG_DEAD = "_long_dead"
ATTENDS = "_attends"
FOCUS = "_focus"
SPREAD = "_spread"
RELATIVE_SPREAD = "_relative_spread"
FLOAT16_FLOOR = "_float16_floor"
MOVED = "_moved"
NETWORK = "_network"
FAMILY = "_family"
IS_OUTPUT = "_is_output"
OVERSHOOT = "_overshoot"
# A curve for the diagnosis, with points at measured steps only.
SKILL = "_skill"

SUMMARY = "gradwatch/"
CLIPPED_SHARE = "clipped_share"


def source_of(stat: str) -> str:
    return _TABLE[stat][0]


def meaning_of(stat: str) -> str:
    return _TABLE[stat][1] if stat in _TABLE else stat.replace("_", " ")


def shown_name(layer: str) -> str:
    """The layer's name in logged keys and pictures, where the root cannot be the empty string."""
    return layer or "_root"
