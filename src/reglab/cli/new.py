"""`reglab new`: create a user project that depends on the installed package."""

import argparse
import json
import re
from importlib.metadata import distributions
from pathlib import Path

from jinja2 import Template

from reglab import __version__
from reglab.errors import Refusal
from reglab.processes import join_command

TEMPLATE_DIRECTORY = Path(__file__).parents[1] / "template"
# Under their real names, these would take effect in reglab's own source tree.
RENAMED_FILES = {
    "gitignore": ".gitignore",
    "python-version": ".python-version",
    "pyproject.toml.jinja": "pyproject.toml",
}


def main(arguments: list[str]) -> int:
    """Copy the project template into the directory in `arguments`, and return the exit code."""
    parser = argparse.ArgumentParser(
        prog="reglab new",
        description="Create a project: train.py, conf/, a penalty, an experiment and a test.",
    )
    parser.add_argument("directory", type=Path, metavar="DIR", help="created if it does not exist")
    project = parser.parse_args(arguments).directory.expanduser()

    sources = {}  # by destination
    for source in sorted(TEMPLATE_DIRECTORY.rglob("*")):
        if source.is_file() and source.suffix != ".pyc":
            directory = project / source.parent.relative_to(TEMPLATE_DIRECTORY)
            sources[directory / RENAMED_FILES.get(source.name, source.name)] = source
    for destination in sources:
        if destination.exists() or destination.is_symlink():
            raise Refusal(f"{destination} exists and is not overwritten: choose another directory")
        if file := next(filter(Path.is_file, destination.parents), None):
            raise Refusal(f"{file} is a file, but must be a directory")
    for destination, source in sources.items():
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.write_text(_render_file(source, project), "utf-8")
    print(f"Next:\n  cd {join_command([str(project)])}\n  python train.py experiment=orthogonality")
    return 0


def _render_file(file: Path, project: Path) -> str:
    text = file.read_text("utf-8")
    if file.suffix != ".jinja":
        return text
    name = "-".join(re.findall("[a-z0-9]+", project.resolve().name.lower()))
    template: Template = Template(text, keep_trailing_newline=True)
    return template.render(
        name="study" if name in ("", "reglab") else name,
        requirement=f"reglab[tune] @ {_get_origin_url()}",
        version=__version__,
    )


def _get_origin_url() -> str:
    """Return the URL of the wheel, directory or commit that reglab was installed from (PEP 610).

    reglab is on no package index, where its bare name might resolve to another project.
    """
    records = (package.read_text("direct_url.json") for package in distributions(name="reglab"))
    if not (record := next(records, None)):  # a checkout on PYTHONPATH
        return TEMPLATE_DIRECTORY.parents[2].as_uri()
    origin = json.loads(record)
    if vcs := origin.get("vcs_info"):
        return f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    return str(origin["url"])
