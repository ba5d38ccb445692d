"""Data sets as researchers write them, for test_datasets.py and test_streaming.py."""

import random
from pathlib import Path

import numpy as np
import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset, random_split

GENERATOR = np.random.default_rng(0)
NOISE = {
    "none": lambda dataset: 0,
    "torch": lambda dataset: torch.rand(()).item(),
    "numpy": lambda dataset: np.random.rand(),
    "python": lambda dataset: random.random(),
    "attribute": lambda dataset: dataset.generator.random(),
    "module": lambda dataset: GENERATOR.random(),
    "entropy": lambda dataset: np.random.default_rng().random(),
    "rare": lambda dataset: float(torch.rand(()) < 1e-6),
}


class Blobs(Dataset):
    """1×6×6 images in three classes. `noise` names the generator of a random brightness."""

    classes = ("ant", "bee", "fly")

    def __init__(self, count=600, start=0, noise="none", transform=None):
        self.y = np.arange(count) % 3
        centers = np.random.default_rng(0).normal(size=(3, 1, 6, 6))
        x = 0.3 * centers[self.y] + np.random.default_rng(start + 1).normal(size=(count, 1, 6, 6))
        self.x, self.noise, self.transform = torch.tensor(x).float(), noise, transform
        self.generator = np.random.default_rng()

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        x = self.x[index] + NOISE[self.noise](self)
        return (self.transform(x) if self.transform else x), int(self.y[index])


class FileRecords(Dataset):
    """Reads float32 records through one open file, whose offset forked workers would share."""

    def __init__(self, root, width):
        self.file, self.width = Path(root).open("rb", buffering=0), width  # noqa: SIM115
        self.count = Path(root).stat().st_size // (4 * width)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.file.seek(4 * self.width * index)
        sum(range(2000))  # another worker runs meanwhile
        return np.frombuffer(self.file.read(4 * self.width), np.float32), index % 2


class BlobsDataModule(LightningDataModule):
    """Splits with the global generator, as many data modules do."""

    def setup(self, stage):
        if stage == "fit":
            self.train, self.val = random_split(Blobs(), [500, 100])
        if stage == "test":
            self.test = Blobs(90, start=1)

    def train_dataloader(self):
        return DataLoader(self.train, batch_size=32, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, batch_size=32)

    def test_dataloader(self):
        return DataLoader(self.test, batch_size=32)


def split_blobs(seed=42):
    parts = random_split(Blobs(), [500, 100], torch.Generator().manual_seed(seed))
    return dict(zip(("train", "val"), parts, strict=True))


class SeededDataModule(BlobsDataModule):
    def __init__(self, seed=42):
        super().__init__()
        self.seed = seed

    def setup(self, stage):
        super().setup(stage)
        self.train, self.val = split_blobs(self.seed).values() if stage == "fit" else (None, None)


def split_unseeded():
    return dict(zip(("train", "val"), random_split(Blobs(), [500, 100]), strict=True))
