"""Two experiments as plain PyTorch loops. Usage: toy_overfit, or l1_l2 IMAGE_DIRECTORY."""

import itertools
import sys
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

Loader = Iterable[Sequence[Tensor]]


def build_mlp(
    widths: Sequence[int], activation: type[nn.Module], rates: Sequence[float] = ()
) -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    for index, (fan_in, fan_out) in enumerate(itertools.pairwise(widths[:-1])):
        layers += [nn.Linear(fan_in, fan_out), activation()]
        layers += [nn.Dropout(rates[index])] if rates else []
    return nn.Sequential(*layers, nn.Linear(*widths[-2:]))


def train_epoch(
    network: nn.Module,
    optimizer: torch.optim.Optimizer,
    loader: Loader,
    compute_penalty: Callable[[], Tensor] | None = None,
) -> None:
    network.train()
    for x, y in loader:
        loss = cross_entropy(network(x), y)
        optimizer.zero_grad()
        (loss + compute_penalty() if compute_penalty else loss).backward()
        optimizer.step()


@torch.no_grad()
def compute_accuracy(network: nn.Module, loader: Loader) -> float:
    network.eval()
    return torch.cat([network(x).argmax(1) == y for x, y in loader]).float().mean().item()


def run_toy_overfit() -> None:
    for seed in range(5):
        torch.manual_seed(seed)
        x, line = torch.rand(10, 1), torch.linspace(0, 1, 40)[:, None]
        y = 2 * x + 2 * torch.randn(10, 1)
        network = build_mlp([1, 300, 500, 1], nn.LeakyReLU)
        optimizer = torch.optim.Adam(network.parameters(), lr=1e-4)
        history = []
        for epoch in range(1, 10_001):
            loss = mse_loss(network(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if epoch % 50 == 0:
                with torch.no_grad():
                    history.append((loss.item(), mse_loss(network(line), 2 * line).item()))
        print(history[-1])


def run_l1_l2(root: str) -> None:
    from torch.utils.data import DataLoader, Subset
    from torchvision import transforms
    from torchvision.datasets import ImageFolder

    scale = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
    pool, test = (ImageFolder(f"{root}/{split}", scale) for split in ("train", "val"))
    for l1, l2, seed in itertools.product([0, 0.001], [0, 0.001], range(5)):
        torch.manual_seed(seed)
        rows = torch.randperm(len(pool)).tolist()
        train = DataLoader(Subset(pool, rows[:100]), 128, shuffle=True)
        val = DataLoader(Subset(pool, rows[100:200]), 128)
        network = build_mlp([3072, 128, 32, 3], nn.ReLU)
        optimizer = torch.optim.SGD(network.parameters(), lr=5e-3, momentum=0.99)

        def compute_penalty(network: nn.Module = network, l1: float = l1, l2: float = l2) -> Tensor:
            terms = [l1 * p.abs().sum() for p in network.parameters() if l1]
            return sum(terms + [l2 * p.square().sum() for p in network.parameters() if l2])

        history = []
        for _ in range(150):
            train_epoch(network, optimizer, train, compute_penalty)
            history.append(compute_accuracy(network, val))
        print(history[-1], compute_accuracy(network, DataLoader(test, 128)))


if __name__ == "__main__":
    {"toy_overfit": run_toy_overfit, "l1_l2": run_l1_l2}[sys.argv[1]](*sys.argv[2:])
