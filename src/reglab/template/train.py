"""Run `reglab train` with the modules and the `conf/` of this directory. See `--help`."""

from pathlib import Path

from reglab.cli.main import train

if __name__ == "__main__":
    train(project=Path(__file__).parent)
