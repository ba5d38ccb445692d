"""The progress display: bars on a terminal or in a notebook, and plain lines when piped."""

import sys
import time
from collections.abc import Sequence
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from reglab.files import format_number
from reglab.storage.directories import Result, Row, select_summaries
from reglab.storage.options import format_value
from reglab.training.job import Job

MAX_LINES_PER_RUN = 20  # of epoch lines, when the output of a single run is piped
REFRESHES_PER_SECOND = 4


class ProgressDisplay:
    """Shows the progress of a set of jobs. The bars are visible inside its `with` block.

    Args:
        console: From `create_console`.
        total: The number of jobs. A single job prints its epochs when there are no bars.
        prints_results: Print a line for each job that ends, if there are several.
    """

    def __init__(self, console: Console, total: int, prints_results: bool) -> None:
        self.console, self.total, self.prints_results = console, total, prints_results
        self._is_live = console.is_terminal and not console.quiet
        self._cell: Any = None  # IPython's handle on the bar in a notebook
        self._refreshed_at = 0.0
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[note]}", markup=False),
            TimeRemainingColumn(),
            console=console,
            transient=True,
            refresh_per_second=REFRESHES_PER_SECOND,
            disable=not self._is_live,
        )
        self._total_task = self._bars.add_task("all runs", total=total, note="", visible=total > 1)
        self._tasks: dict[str, TaskID] = {}  # by the name of a running job
        self._fractions: dict[TaskID, float] = {}  # of each task's epochs that are done
        self._ended_count = 0

    def __enter__(self) -> Self:
        if self._is_live:
            self._bars.start()
        elif is_in_notebook() and not self.console.quiet:
            display = sys.modules["IPython.display"].display
            self._cell = display(self._render_html(), raw=True, display_id=True)
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self._bars.stop()
        elif self._cell:
            self._cell.update(self._render_html(), raw=True)

    def start_jobs(self, jobs: Sequence[Job]) -> None:
        """Add one bar for a job, or for the jobs of a stack, which advance together."""
        label = jobs[0].name.rpartition("_")[0][-28:] if len(jobs) == 1 else f"{len(jobs)} stacked"
        task = self._bars.add_task(label, total=1, note="")
        self._tasks |= {job.name: task for job in jobs}
        self._fractions[task] = 0

    def update_job(self, job: Job, row: Row) -> None:
        """Show a new row of the job's history."""
        task, monitor = self._tasks[job.name], job.config.monitor
        previous_line = int(self._fractions[task] * MAX_LINES_PER_RUN)
        fraction = self._fractions[task] = row["epoch"] / job.config.epochs
        epoch = f"epoch {row['epoch']:.0f}/{job.config.epochs}"
        if self._is_live or self._cell:
            note = f"{epoch}  {_format_scores(row, monitor)}"
            self._bars.update(task, completed=fraction, note=note)
            self._update_total()
        elif self.total == 1 and int(fraction * MAX_LINES_PER_RUN) > previous_line:
            names = dict.fromkeys(["train/loss", "val/loss", "val/acc", monitor])
            self.console.print(f"{epoch}  {_format_scores(row, *names)}")

    def finish_job(self, job: Job, result: Result) -> None:
        """Report a running job's result, and remove its bar unless other jobs share it."""
        task = self._tasks.pop(job.name)
        if task not in self._tasks.values():
            self._bars.remove_task(task)
        self.print_result(job, result)

    def print_result(self, job: Job, result: Result) -> None:
        """Count the job as ended, and print its outcome. A notebook omits successes."""
        self.advance_total()
        is_finished = result.status == "finished"
        if self.prints_results and self.total > 1 and not (self._cell and is_finished):
            outcome = _format_scores(result.metrics, job.config.monitor) or result.message
            line = f"[{self._ended_count}/{self.total}] {job.name} {result.status}: {outcome}"
            self.console.print(line, style=None if is_finished else "red")

    def advance_total(self) -> None:
        """Count one more job as ended."""
        self._ended_count += 1
        self._update_total()

    def _update_total(self) -> None:
        completed = self._ended_count + sum(self._fractions[task] for task in self._tasks.values())
        note = f"{self._ended_count}/{self.total}"
        self._bars.update(self._total_task, completed=completed, note=note)
        if self._cell and time.monotonic() - self._refreshed_at > 1 / REFRESHES_PER_SECOND:
            self._refreshed_at = time.monotonic()
            self._cell.update(self._render_html(), raw=True)

    def _render_html(self) -> dict[str, str]:
        done, text = self._bars.tasks[0].completed, f"{self._ended_count} of {self.total} runs"
        bar = f'<progress value="{done:.2f}" max="{self.total}" style="width: 20em"></progress>'
        return {"text/html": f"{bar} {text}", "text/plain": text}


def create_console(quiet: bool) -> Console:
    """Return a console that prints text verbatim, and without colours in a notebook."""
    options: dict[str, Any] = {"force_jupyter": False}
    if is_in_notebook():
        options |= {"force_terminal": False, "color_system": None}
    return Console(markup=False, highlight=False, soft_wrap=True, quiet=quiet, **options)


def print_data_summary(console: Console, jobs: Sequence[Job]) -> None:
    """Print what was inferred about the data, and the `auto` options that were chosen for it."""
    summaries = dict.fromkeys(job.data_summary for job in jobs)
    for summary in (shown := select_summaries(summaries)):
        console.print(f"Data: {summary}")
    if shown and len(summaries) > len(shown):
        console.print(f"Data: and {len(summaries) - len(shown)} more, described in the report.")
    config = jobs[0].config
    names = sorted(config.auto_options - {"momentum", "beta2", "shrinkage"})
    if len(summaries) > 1:  # each has its own values
        names = [name for name in names if len({getattr(job.config, name) for job in jobs}) == 1]
    if config.data.adapt and names:
        chosen = [f"{name}={format_value(getattr(config, name))}" for name in names]
        console.print(f"Chosen for it: {' '.join(chosen)}")


def is_in_notebook() -> bool:
    """Return whether this process is a Jupyter kernel, without importing IPython."""
    shell = "IPython.display" in sys.modules and sys.modules["IPython"].get_ipython()
    return hasattr(shell, "kernel")


def _format_scores(scores: Row, *names: str) -> str:
    return "  ".join(f"{name} {format_number(scores[name])}" for name in names if name in scores)
