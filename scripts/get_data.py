"""Make Fashion-MNIST available: from a local copy, the mirrors, or Debian's package."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from reglab.data.cache import get_cache_directory
from reglab.data.fashion_mnist import fashion_mnist
from reglab.errors import Refusal


def download_from_apt() -> None:
    """Use temporary package lists, which need neither root nor an earlier `apt-get update`."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "lists/partial").mkdir(parents=True)
        apt = [
            "apt-get",
            "-qq",
            f"-oDir::State::Lists={directory}/lists",
            f"-oDir::Cache={directory}",
        ]
        subprocess.run([*apt, "update"], capture_output=True)  # may fail for an unrelated source
        download = [*apt, "download", "dataset-fashion-mnist"]
        subprocess.run(download, cwd=directory, check=True, capture_output=True)
        subprocess.run(
            ["dpkg-deb", "-x", next(Path(directory).glob("*.deb")), directory], check=True
        )
        files = Path(directory, "usr/share/datasets/fashion-mnist")
        shutil.copytree(files, get_cache_directory() / "fashion_mnist", dirs_exist_ok=True)


try:
    fashion_mnist()
except Refusal as refusal:
    try:
        download_from_apt()
        fashion_mnist()
    except (OSError, Refusal, subprocess.CalledProcessError):
        sys.exit(str(refusal))
