"""What each of torch's loss functions expects."""

from typing import NamedTuple

LOGITS, LOG_PROBABILITIES, PROBABILITIES, ANY_VALUES = "logits", "log-probabilities", "probabilities", "any values"
CLASSES, LABEL_SEQUENCES, DISTRIBUTIONS = "classes", "label sequences", "distributions"


class Expects(NamedTuple):
    """What a loss function takes as its scores and as its targets.

    Attributes:
        class_axis: The axis of the scores along which they make one distribution, if the function fixes one.
        operators: The autograd operators whose first operand is the scores. They show a loss that is written by hand.
    """

    scores: str
    targets: str
    class_axis: int | None = None
    operators: tuple[str, ...] = ()


LOSSES = {
    "cross_entropy": Expects(LOGITS, CLASSES, class_axis=1),
    "nll_loss": Expects(LOG_PROBABILITIES, CLASSES, class_axis=1, operators=("NllLoss", "NllLoss2D")),
    "ctc_loss": Expects(LOG_PROBABILITIES, LABEL_SEQUENCES, class_axis=-1, operators=("CtcLoss", "CudnnCtcLoss")),
    "kl_div": Expects(LOG_PROBABILITIES, DISTRIBUTIONS),
    "binary_cross_entropy": Expects(PROBABILITIES, PROBABILITIES),
    "binary_cross_entropy_with_logits": Expects(LOGITS, PROBABILITIES, operators=("BinaryCrossEntropyWithLogits",)),
    **dict.fromkeys(("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"), Expects(ANY_VALUES, ANY_VALUES)),
    # The first halves of losses that are written by hand.
    "log_softmax": Expects(LOGITS, CLASSES, operators=("LogSoftmax",)),
    "logsigmoid": Expects(LOGITS, PROBABILITIES, operators=("LogSigmoid",)),
}
BY_OPERATOR = {operator: name for name, expects in LOSSES.items() for operator in expects.operators}
WITH_TARGETS = frozenset(LOSSES) - {"log_softmax", "logsigmoid"}
