"""The data of the examples: scikit-learn's 1,797 handwritten digits of 8 by 8 pixels."""

import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset


def digit_loader(batch_size: int = 64) -> DataLoader:
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)
    return DataLoader(TensorDataset(images, torch.tensor(digits.target)), batch_size, shuffle=True, drop_last=True)
