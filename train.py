"""Train one run, or with -m a sweep. `python train.py --help` explains the options."""

from pathlib import Path

from reglab.cli.main import train

if __name__ == "__main__":
    train(project=Path(__file__).parent)
