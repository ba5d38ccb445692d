"""Time reglab against the alternatives, and print a table. Run it on an idle machine."""

import argparse
import os
import tempfile
from pathlib import Path

import commands
import fine_tuning
import goals
import layers
import stacks
import streaming
import variations
from inputs import create_torchvision_copy
from timing import Benchmark

MODULES = (goals, stacks, streaming, variations, layers, commands, fine_tuning)
PARTS = {name: part for module in MODULES for name, part in module.PARTS.items()}
PARTS["gpu"] = goals.time_gpu_runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(goals.PARTS), help=", ".join(PARTS))
    parser.add_argument("--rounds", type=int, default=3, help="rounds per CPU timing (default: 3)")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"unknown part: {unknown.pop()}")
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        benchmark = Benchmark(create_torchvision_copy(Path(directory)), args.rounds)
        print("| workload | baseline | reglab | |\n| --- | --- | --- | --- |")
        for row in (row for name in args.parts for row in PARTS[name](benchmark)):
            print(f"| {' | '.join(row)} |", flush=True)


main()
