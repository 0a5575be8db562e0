"""Configures the callback from a file: python examples/from_yaml.py fit --config examples/from_yaml.yaml"""

from lightning.pytorch.cli import LightningCLI
from resnet import ResNet

if __name__ == "__main__":
    LightningCLI(ResNet)
