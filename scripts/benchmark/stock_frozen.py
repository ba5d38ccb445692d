"""A head on a frozen ResNet-18 in stock Lightning. Usage: DIRECTORY OUT SIZE EPOCHS RATES...

Each of RATES is a job's dropout rate. They run sequentially in this process, as Hydra's would.
The backbone runs in evaluation mode and without gradients.
"""

import copy
import sys

import lightning
import timm
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder


class Classifier(lightning.LightningModule):
    def __init__(self, backbone: nn.Module, class_count: int, rate: float) -> None:
        super().__init__()
        self.backbone = backbone.requires_grad_(False)
        self.head = nn.Sequential(nn.Dropout(rate), nn.Linear(backbone.num_features, class_count))

    def compute_loss(self, split: str, x: Tensor, y: Tensor) -> Tensor:
        with torch.no_grad():
            features = self.backbone.eval()(x)
        outputs = self.head(features)
        loss = nn.functional.cross_entropy(outputs, y)
        scores = {f"{split}/loss": loss, f"{split}/acc": (outputs.argmax(1) == y).float().mean()}
        self.log_dict(scores, on_step=False, on_epoch=True)
        return loss

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.compute_loss("train", *batch)

    def validation_step(self, batch: list[Tensor]) -> None:
        self.compute_loss("val", *batch)

    def test_step(self, batch: list[Tensor]) -> None:
        self.compute_loss("test", *batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.head.parameters(), lr=0.01, weight_decay=0)


def run_jobs(root: str, out: str, size: str, epochs: str, *rates: str) -> None:
    backbone = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
    config = timm.data.resolve_model_data_config(backbone)
    resize = transforms.Resize(int(size), transforms.InterpolationMode(config["interpolation"]))
    normalize = transforms.Normalize(config["mean"], config["std"])
    transform = transforms.Compose([resize, transforms.ToTensor(), normalize])
    train, val, test = (ImageFolder(f"{root}/{x}", transform) for x in ("train", "val", "test"))
    for rate in rates:
        lightning.seed_everything(0)
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=int(epochs),
            logger=TensorBoardLogger(out),
            callbacks=ModelCheckpoint(monitor="val/acc", mode="max"),
            enable_progress_bar=False,
            num_sanity_val_steps=0,
        )
        model = Classifier(copy.deepcopy(backbone), len(train.classes), float(rate))
        trainer.fit(model, DataLoader(train, 32, shuffle=True), DataLoader(val, 32))
        trainer.test(dataloaders=DataLoader(test, 32), ckpt_path="best")


if __name__ == "__main__":
    run_jobs(*sys.argv[1:])
