"""The calls to venv and pip that `scripts/setup` makes.

python scripts/install.py --create .venv   a new environment, which shares this Python's PyTorch
python scripts/install.py tune,export      reglab and these extras, or `dev`, into this Python
"""

import os
import re
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[1]
TORCH_INDEX = "https://download.pytorch.org/whl/"
UNPINNED_EXTRAS = {"mlflow", "ray"}  # they require older versions than constraints.txt has


def parse_version(text):
    return tuple(map(int, re.search(r"(\d+)\.(\d+)", text).groups()))


def find_supported_torch():
    """Return the installed PyTorch distribution, unless it is older than pyproject.toml allows."""
    minimum = re.search(r'"torch>=[\d.]+', (ROOT / "pyproject.toml").read_text("utf-8"))[0]
    torch = next(iter(distributions(name="torch")), None)
    return torch if torch and parse_version(torch.version) >= parse_version(minimum) else None


def create_environment(directory):
    """`--system-site-packages` would miss a PyTorch that is in another virtual environment."""
    venv.create(directory, symlinks=os.name != "nt")
    if torch := find_supported_torch():
        packages = sysconfig.get_path("purelib", "venv", {"base": directory})
        Path(packages, "shared-torch.pth").write_text(f"{torch.locate_file('')}\n", "utf-8")


def build_pip_arguments(extras, torch_version, build):
    """Return the arguments of each `pip install`, keeping an installed `torch_version`'s build."""
    options = []
    if torch_version:  # otherwise the latest torchvision would replace it
        options, build = [f"torch=={torch_version}"], torch_version.partition("+")[2]
    if re.fullmatch(r"(cpu|cu|rocm|xpu)[\d.]*", build):
        options += ["--extra-index-url", TORCH_INDEX + build]
    pins = (ROOT / "constraints.txt").read_text("utf-8").split()
    has_pinned_torch = not torch_version or f"torch=={torch_version.partition('+')[0]}" in pins
    if has_pinned_torch and not UNPINNED_EXTRAS & set(extras.split(",")):
        options += ["--constraint", "constraints.txt"]
    if extras != "dev":
        return [[*options, "--editable", f".[{extras}]"]]
    ray_launcher = ["--no-deps", "hydra-ray-launcher<1.4; python_version < '3.15'"]
    return [[*options, "--editable", ".", "--group", "dev"], ray_launcher]


def run_python(*arguments):
    if exit_code := subprocess.run([sys.executable, *arguments], cwd=ROOT).returncode:
        sys.exit(exit_code)


def install_project(extras):
    if not find_spec("pip"):  # as in a new environment, or one that uv has created
        subprocess.run([sys.executable, "-m", "ensurepip"], stdout=subprocess.DEVNULL, check=True)
    torch, build = find_supported_torch(), os.environ.get("TORCH", "")
    for arguments in build_pip_arguments(extras, torch and torch.version, build):
        run_python("-m", "pip", "install", "--quiet", "--no-warn-conflicts", *arguments)


if __name__ == "__main__":
    if sys.argv[1] == "--create":
        create_environment(sys.argv[2])
    else:
        install_project(sys.argv[1])
