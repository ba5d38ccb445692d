"""Fine-tuning in a plain PyTorch loop. Usage: IMAGE_DIRECTORY SEED...

It prints the test accuracy to compare with docs/fine-tuning.md. Only the splits are reglab's.
"""

import copy
import sys

import timm
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms import v2

import reglab

EPOCHS, INPUT_SIZE, SIZES = 6, 64, {"train_size": 500, "val_size": 150, "test_size": 600}


def train_model(source: reglab.Source, seed: int) -> float:
    splits = reglab.DataModule(source, seed=seed, **SIZES).splits
    torch.manual_seed(seed)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(source.classes))
    config = timm.data.resolve_model_data_config(model)
    transform = v2.Compose(
        [
            v2.ToDtype(torch.float32, scale=True),
            v2.Resize(INPUT_SIZE, v2.InterpolationMode(config["interpolation"])),
            v2.Normalize(config["mean"], config["std"]),
        ]
    )
    train, val, test = (
        TensorDataset(transform(torch.tensor(x)), torch.tensor(y))
        for x, y in (splits.train, splits.val, splits.test)
    )

    @torch.no_grad()
    def compute_accuracy(model: nn.Module, data: TensorDataset) -> float:
        hits: list[Tensor] = [model.eval()(x).argmax(1) == y for x, y in DataLoader(data, 32)]
        return torch.cat(hits).float().mean().item()

    loader = DataLoader(train, batch_size=32, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)
    steps = EPOCHS * len(loader)
    scheduler = torch.optim.lr_scheduler.LambdaLR(  # up over a tenth of the steps, then down
        optimizer, lambda step: min((step + 1) / (0.1 * steps), (steps - step) / (0.9 * steps))
    )
    best_accuracy, best_model = 0.0, model
    for _ in range(EPOCHS):
        model.train()
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            scheduler.step()
        if (accuracy := compute_accuracy(model, val)) > best_accuracy:
            best_accuracy, best_model = accuracy, copy.deepcopy(model)
    return compute_accuracy(best_model, test)


if __name__ == "__main__":
    for seed in map(int, sys.argv[2:]):
        accuracy = train_model(reglab.image_folder(sys.argv[1]), seed)
        print(f"seed {seed}: test accuracy {accuracy:.4f}", flush=True)
