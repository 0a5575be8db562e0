"""Whether other threads of the user's are running. What they share with a step must not be rewound under them."""

import sys
import threading
import traceback
from types import FrameType

# Threads of these packages neither draw from the global generators nor touch a module's attributes.
_BYSTANDERS = frozenset(
    {"torch", "lightning", "pytorch_lightning", "tqdm", "rich", "tensorboard", "tensorboardX"}
    | {"wandb", "mlflow", "comet_ml", "litlogger", "sentry_sdk", "fsspec", "ipykernel", "IPython", "debugpy", "execnet"}
    | {"zmq", "pytest_timeout"}
)
# These only call the code of others. IPython 8 runs its history's thread through `decorator`.
_CALLERS = sys.stdlib_module_names | {"decorator"}


def user_threads_are_running() -> bool:
    """Whether another thread is in the user's code. An idle worker of a pool is not, and nor is a logger's thread."""
    others = (frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident())
    return any(_owner(frame) not in (None, *_BYSTANDERS) for frame in others)


def _owner(top: FrameType) -> str | None:
    """The package of a thread's outermost frame that is not the standard library's."""
    packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in traceback.walk_stack(top)]
    return next((package for package in reversed(packages) if package not in _CALLERS), None)
