"""What `docs/architecture.md` says of the source."""

import os
import pkgutil
import shutil
import subprocess
import sys

from reglab.config.regularizers import REGULARIZERS
from reglab.config.schema import load_defaults

from formulas import REGULARIZER_CASES
from harness import ROOT


def test_specs_agree_with_their_classes():
    for spec in REGULARIZERS.values():
        component = pkgutil.resolve_name(spec.target)
        assert getattr(component, "needs_classes", False) == (spec.needs == "classes")
        assert getattr(component, "needs_pictures", False) == (spec.needs == "images")


def test_every_regularizer_has_a_default_a_check_and_docs():
    checked = " ".join(case.options for case in REGULARIZER_CASES.values())
    docs = (ROOT / "docs/regularizers.md").read_text("utf-8")
    for option, spec in REGULARIZERS.items():
        if spec.domain:
            assert (load_defaults()[option], f"`{option}=" in docs) == (0, True)
        assert f"{option}={{}}" in checked or option in ("patience", "select")


def test_a_new_regularizer_needs_a_class_a_spec_and_a_default(tmp_path):
    for name in ("src", "conf"):
        shutil.copytree(ROOT / name, tmp_path / name)
    with (tmp_path / "src/reglab/regularizers/output_penalties.py").open("a") as file:
        file.write(
            "class Spread(Penalty):\n"
            "    def __init__(self, fraction): super().__init__(); self.fraction = fraction\n"
            "    def forward(self, step): return self.fraction + 0 * step.loss\n"
        )
    spec = b'Spec("spread", "regularizers.output_penalties.Spread", "fraction", [0.25, 0.75]), '
    for name, anchor, addition in [
        ("src/reglab/config/regularizers.py", b'Spec("fgsm"', spec),
        ("conf/config.yaml", b"\nfgsm: 0", b"\nspread: 0"),
    ]:
        file = tmp_path / name
        file.write_bytes(file.read_bytes().replace(anchor, addition + anchor))
    script = """
import reglab, pytest
from reglab.cli.help import format_train_help
from reglab.config.compose import compose_config
from reglab.analysis.baseline import REGULARIZER_OPTIONS
from pathlib import Path
assert "spread=0.25,0.75" in format_train_help("train", Path())
assert compose_config(["experiment=leaderboard"]).hydra.sweeper.alone["spread"] == "0.25,0.75"
assert "spread" in REGULARIZER_OPTIONS
with pytest.raises(reglab.Refusal, match="from 0 to 1"):
    reglab.train(spread=2)
run = reglab.train(data="toy", hidden=[2], epochs=1, spread=0.5, quiet=True)
assert run.metrics["penalty/spread"] == 0.5
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "src")}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
