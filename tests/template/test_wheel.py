import os
import subprocess
import sys
import tomllib
from pathlib import Path

from reglab import __version__

from harness import ROOT, read_results

# A schedule that records where the calling process imported reglab from.
PROBE_MODULE = """\
import reglab
from reglab.config.schema import CONF_DIRECTORY

def schedule(step, steps):
    with open("origins.txt", "a") as file:
        print(reglab.__file__, CONF_DIRECTORY, sep="\\n", file=file)
    return 1
"""


def test_wheel_runs_in_an_empty_directory(tiny, tmp_path):
    site, empty = tmp_path / "site", tmp_path / "empty"
    empty.mkdir()

    def run_command(*command):
        environment = os.environ | {"PYTHONPATH": str(site)}  # takes precedence over the checkout
        subprocess.run(command, cwd=empty, env=environment, check=True)

    run_command(
        sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT
    )
    (wheel,) = tmp_path.glob("*.whl")
    run_command(
        sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel
    )
    (site / "probe.py").write_text(PROBE_MODULE)

    sweep = ["-m", *tiny, "dropout=0.2,0.5", "scheduler._target_=probe.schedule"]
    run_command(site / "bin/reglab", "train", *sweep)
    (out,) = (empty / "outputs").iterdir()
    outcomes = [(result.config["dropout"], result.status) for result in read_results(out)]
    assert outcomes == [(0.2, "finished"), (0.5, "finished")]
    assert (out / "report.html").exists()
    origins = set(map(Path, (empty / "origins.txt").read_text().splitlines()))
    assert origins == {site / "reglab/__init__.py", site / "reglab/conf"}

    run_command(site / "bin/reglab", "new", "study")
    files = [path for path in (empty / "study").rglob("*") if path.is_file()]
    assert {path.relative_to(empty / "study").as_posix() for path in files} == {
        *(".gitignore", "README.md", "penalties.py", "train.py", "tests/test_penalties.py"),
        *("conf/experiment/orthogonality.yaml", "conf/penalty/orthogonality.yaml"),
        *("conf/local/default.yaml", "pyproject.toml", ".python-version"),
    }
    metadata = tomllib.loads((empty / "study/pyproject.toml").read_text())
    assert metadata["project"]["dependencies"] == [f"reglab[tune] @ {wheel.as_uri()}"]
    assert metadata["tool"]["reglab"] == {"created-with": __version__}
    assert (empty / "study/.python-version").read_text() == (ROOT / ".python-version").read_text()
