name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  TORCH: cpu # a runner has no GPU, and the CUDA build of PyTorch is many times the size
  PYTHON: python # the one that setup-python installs

jobs:
  suite:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest]
        python: ["3.14", "3.15"]
        include:
          - {os: macos-latest, python: "3.14"}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - run: scripts/test

  # uv ignores constraints.txt, so this job meets each new release of a dependency.
  uv:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: astral-sh/setup-uv@v7
      - run: uv sync
      - run: uv run train.py -m data=toy epochs=20 dropout=0,0.2 seed=0,1
      - run: uv run pytest tests/platforms/test_libraries.py

  windows:
    runs-on: windows-latest
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: scripts/setup dev
      - run: .venv/Scripts/python train.py -m data=toy epochs=20 dropout=0,0.2 seed=0,1
      # The other tests send POSIX signals, or start DDP and the cluster launchers.
      - run: >-
          .venv/Scripts/python -m pytest tests/config tests/networks tests/platforms
          tests/report/test_stats.py tests/report/test_verdict.py tests/stacking/test_stacks.py
