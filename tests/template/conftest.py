import re
import sys

import pytest

from reglab.cli import new

from harness import read_doc_examples


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A new project as the working directory. Its modules are unloaded afterwards."""
    directory = tmp_path / "my study"
    new.main([str(directory)])
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield directory
    for file in directory.glob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.fixture
def extended(project):
    """`project` with every example file of the docs."""
    for page in ("extending.md", "methods.md", "metrics.md"):
        for block in read_doc_examples(page, "python|yaml"):
            file = project / re.findall(r"^# (\S+)$", block, re.MULTILINE)[0]
            file.parent.mkdir(exist_ok=True)
            file.write_text(block, encoding="utf-8")
    return project
