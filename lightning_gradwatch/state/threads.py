"""Whether other threads of the user's are running. What they share with a step must not be rewound under them."""

import sys
import threading
import traceback

# Threads of these packages neither draw from the global generators nor touch a module's attributes.
_BYSTANDERS = frozenset(
    {"torch", "multiprocessing", "lightning", "pytorch_lightning", "tqdm", "rich", "tensorboard", "tensorboardX"}
    | {"wandb", "mlflow", "comet_ml", "litlogger", "sentry_sdk", "fsspec", "ipykernel", "IPython", "debugpy", "execnet"}
    | {"pytest_timeout"}
)


def user_threads_are_running() -> bool:
    """Whether any other thread is running code of none of the packages that are known to be harmless."""
    others = (frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident())
    stacks = (
        {str(f.f_globals.get("__name__")).partition(".")[0] for f, _ in traceback.walk_stack(top)} for top in others
    )
    return any(packages.isdisjoint(_BYSTANDERS) for packages in stacks)
