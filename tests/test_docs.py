"""The training commands in the docs, and their links."""

import re
import shlex

import pytest

from reglab.config.compose import compose_config, compose_configs
from reglab.config.overrides import create_parser, expand_sweep, normalize_override

from harness import ROOT, train_run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The other pages refer to files that the reader creates, and have separate tests.
GENERAL_PAGES = ["README", "options", "sweeps", "regularizers", "experiments", "devices", "limits"]
COMMANDS = [
    command
    for page in PAGES
    if page.stem in GENERAL_PAGES
    for command in re.findall(
        r"^(?:python train\.py|scripts/run) (.+)", page.read_text("utf-8"), re.M
    )
    if "data=table" not in command  # tests/tables covers those
]


@pytest.mark.parametrize("command", COMMANDS)
def test_documented_command_is_valid_and_its_last_job_trains(command, tmp_path):
    if "hydra/launcher" in command:
        pytest.importorskip("submitit" if "slurm" in command else "ray")
    overrides = [
        normalize_override(argument)
        for argument in shlex.split(command, comments=True)
        if "=" in argument
    ]
    jobs = expand_sweep(create_parser(), overrides, {}, {})
    config = compose_configs(jobs)[-1]

    local_overrides = ["accelerator=cpu", "devices=1", "num_nodes=1", "epochs=1"]
    if config.data.name != "toy":
        local_overrides += [
            "data=fashion_mnist",
            "data.root=null",
            "data.train_size=64",
            "data.val_size=64",
        ]
    assert train_run(tmp_path, *jobs[-1], *local_overrides).read_result().status == "finished"


def test_documented_experiment_file_expands_to_25_jobs(tmp_path, monkeypatch):
    (example,) = re.findall(
        r"```yaml\n(.*?)```", (ROOT / "docs/sweeps.md").read_text("utf-8"), re.S
    )
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/mine.yaml").write_text(example)
    monkeypatch.chdir(tmp_path)
    sweeper = compose_config(["experiment=mine"]).hydra.sweeper
    configs = compose_configs(
        expand_sweep(create_parser(), ["experiment=mine"], sweeper.params, sweeper.alone)
    )
    assert len(configs) == 25
    assert not any(config.l2 and config.mixup for config in configs)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
