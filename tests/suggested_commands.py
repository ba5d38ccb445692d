"""Running the commands that the report of a search suggests."""

import html
import re
import shlex

from harness import run_cli


def read_page_commands(out):
    page = (out / "report.html").read_text("utf-8")
    return list(map(html.unescape, re.findall(r'<pre class="command">(.*?)</pre>', page)))


def read_terminal_commands(output):
    return re.findall(r"^  (reglab .*)$", output, re.MULTILINE)


def run_suggested_commands(output, out, cwd):
    """Run each command in the terminal `output` and on the page, and return their arguments.

    They must be the same after `reglab report`. Those that continue in `out` run last.
    """
    lines = read_terminal_commands(output)
    if (out / "report.html").exists():
        page_lines = read_page_commands(out)
        assert page_lines[: len(lines)] == lines
        assert read_terminal_commands(run_cli("report", out, cwd=cwd).stdout) == lines
        assert read_page_commands(out) == page_lines
        lines = page_lines
    commands = list(map(shlex.split, lines))
    for command in sorted(commands, key=lambda command: f"out={out}" in command):
        completed = run_cli(*command[1:], cwd=cwd)
        assert completed.returncode == 0, (command, completed.stderr)
    return commands
