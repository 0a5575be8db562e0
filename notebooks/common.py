"""What the notebooks share: their data, and settings that keep the output to what GradWatch says."""

import logging
import re
import warnings

import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

from lightning_gradwatch import GradWatchWarning


def without_cell_paths(message: object) -> str:
    """Jupyter keeps a cell's code in a temporary file, whose name means nothing to a reader."""
    return re.sub(r"\S*ipykernel_\S*\.py", "<cell>", str(message))


logging.disable(logging.INFO)
warnings.simplefilter("ignore")
warnings.simplefilter("always", GradWatchWarning)
warnings.showwarning = lambda message, *_, **__: print(without_cell_paths(message))

QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "default_root_dir": "lightning_logs",
}


def digit_loader() -> DataLoader:
    """scikit-learn's handwritten digits, as rows of 64 pixels from 0 to 1."""
    digits = load_digits()
    rows = TensorDataset(torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target))
    return DataLoader(rows, batch_size=64, shuffle=True, drop_last=True)
