"""The default recipe in stock Lightning. Usage: DATA_DIRECTORY OUT ACCELERATOR RATES...

Each of RATES, such as 0.2,0.5, is a job. They run sequentially in this process, as Hydra's would.
"""

import sys
import time

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader, random_split
from torchmetrics import Accuracy, MeanMetric
from torchvision.datasets import FashionMNIST
from torchvision.transforms import ToTensor


class Classifier(lightning.LightningModule):
    def __init__(
        self, first_rate: float, second_rate: float, in_features: int = 784, lr: float = 0.5
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.network = nn.Sequential(
            nn.Flatten(),
            *(nn.Linear(in_features, 256), nn.ReLU(), nn.Dropout(first_rate)),
            *(nn.Linear(256, 256), nn.ReLU(), nn.Dropout(second_rate)),
            nn.Linear(256, 10),
        )
        splits = ("train", "val", "test")
        self.loss = nn.ModuleDict({f"_{split}": MeanMetric() for split in splits})
        self.acc = nn.ModuleDict({f"_{s}": Accuracy("multiclass", num_classes=10) for s in splits})

    def compute_loss(self, split: str, x: Tensor, y: Tensor) -> Tensor:
        outputs = self.network(x)
        loss = nn.functional.cross_entropy(outputs, y)
        mean_loss, accuracy = self.loss[f"_{split}"], self.acc[f"_{split}"]
        mean_loss.update(loss, len(y))
        accuracy.update(outputs, y)
        scores = {f"{split}/loss": mean_loss, f"{split}/acc": accuracy}
        self.log_dict(scores, on_step=False, on_epoch=True)
        return loss

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.compute_loss("train", *batch)

    def validation_step(self, batch: list[Tensor]) -> None:
        self.compute_loss("val", *batch)

    def test_step(self, batch: list[Tensor]) -> None:
        self.compute_loss("test", *batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)


def run_job(root: str, out: str, accelerator: str, rates: str) -> None:
    lightning.seed_everything(0)
    train, val = random_split(FashionMNIST(root, transform=ToTensor()), [55_000, 5_000])
    test = FashionMNIST(root, train=False, transform=ToTensor())
    # Loader workers help on a GPU. On a CPU they compete with the network for cores.
    workers = {"num_workers": 8, "persistent_workers": True, "pin_memory": True}
    loading = {"batch_size": 256, **(workers if accelerator == "gpu" else {})}
    loaders = [DataLoader(part, shuffle=part is train, **loading) for part in (train, val, test)]
    fit_and_test(Classifier(*map(float, rates.split(","))), loaders, out, accelerator, epochs=10)


def fit_and_test(
    model: Classifier, loaders: list[DataLoader], out: str, accelerator: str, epochs: int
) -> None:
    trainer = lightning.Trainer(
        accelerator=accelerator,
        devices=1,
        max_epochs=epochs,
        logger=TensorBoardLogger(out),
        callbacks=ModelCheckpoint(monitor="val/acc", mode="max", save_last=True),
        enable_progress_bar=False,
    )
    trainer.fit(model, *loaders[:2])
    trainer.test(dataloaders=loaders[2], ckpt_path="best")


if __name__ == "__main__":
    for rates in sys.argv[4:]:
        started = time.perf_counter()
        run_job(*sys.argv[1:4], rates)
        print(f"seconds {time.perf_counter() - started}", flush=True)
