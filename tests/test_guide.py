"""The guide quotes the source as it is, and each of its edits applies."""

import re
import textwrap

import pytest

from harness import ROOT

TEXT = (ROOT / "docs/guide.md").read_text("utf-8")
BLOCKS = list(re.finditer(r"^```(python|diff)\n(.*?)^```", TEXT, re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: f"{block[1]}-{block.start()}")
def test_code_block_matches_the_file_linked_before_it(block):
    file = re.findall(r"\]\(\.\./(src/\S+\.py)\)", TEXT[: block.start()])[-1]
    source = (ROOT / file).read_text("utf-8")
    if block[1] == "diff":
        old, new = (line[2:] for line in block[2].splitlines())
        assert source.count(old) == 1
        compile(source.replace(old, new), file, "exec")
    else:
        assert any(textwrap.indent(block[2], " " * width) in source for width in (4, 8, 12))
