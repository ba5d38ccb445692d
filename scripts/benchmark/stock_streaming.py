"""Two streamed data sets in stock Lightning. Usage: NAME DATA_DIRECTORY EPOCHS WORKER_COUNT"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Subset

SPLITS = ("train", "val", "test")


def augmented_images(root: str) -> dict[str, Dataset]:
    """Fashion-MNIST, with a random crop and flip of each training image."""
    from torchvision import transforms
    from torchvision.datasets import FashionMNIST

    plain = transforms.ToTensor()
    steps = [transforms.RandomCrop(28, padding=2), transforms.RandomHorizontalFlip(), plain]
    return {
        "train": Subset(FashionMNIST(root, transform=transforms.Compose(steps)), range(55_000)),
        "val": Subset(FashionMNIST(root, transform=plain), range(55_000, 60_000)),
        "test": FashionMNIST(root, train=False, transform=plain),
    }


class Records(Dataset):
    def __init__(self, root: str) -> None:
        self.x, self.y = np.load(Path(root, "x.npy"), mmap_mode="r"), np.load(Path(root, "y.npy"))

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.from_numpy(self.x[index].copy()), int(self.y[index])


def large_records(root: str) -> dict[str, Dataset]:
    """Rows of a memory-mapped array, of which a tenth each is for validation and testing."""
    records = Records(root)
    rows = np.split(np.arange(len(records)), [len(records) * 8 // 10, len(records) * 9 // 10])
    return {k: Subset(records, part.tolist()) for k, part in zip(SPLITS, rows, strict=True)}


def main(name: str, root: str, epochs: str, worker_count: str) -> None:
    from stock_lightning import Classifier, fit_and_test

    datasets, options = globals()[name](root), {"batch_size": 256}
    if int(worker_count):
        options |= {"num_workers": int(worker_count), "persistent_workers": True}
        options |= {"multiprocessing_context": "fork"}  # Python's default would import torch again
    loaders = [DataLoader(datasets[key], shuffle=key == "train", **options) for key in SPLITS]
    model = Classifier(0.2, 0.5, in_features=datasets["test"][0][0].numel(), lr=0.01)
    fit_and_test(model, loaders, "stock", "cpu", int(epochs))


if __name__ == "__main__":
    main(*sys.argv[1:])
