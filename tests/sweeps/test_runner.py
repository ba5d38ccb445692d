"""`JobRunner`'s scheduling, with an executor that trains nothing."""

import pytest

from reglab.execution.executor import Executor
from reglab.execution.runner import JobRunner
from reglab.training.job import PreflightResult

from harness import plan_jobs


class FakeExecutor(Executor):
    def __init__(self):
        self.started_seeds = []

    def check_jobs(self, jobs, is_local):
        return PreflightResult(0, True, [])

    def run_stacks(self, stacks, allocation, display):
        for (job,) in stacks:
            self.started_seeds.append(job.config.seed)
            yield job, job.build_result("finished")


@pytest.fixture
def jobs(tiny, tmp_path):
    """Five jobs, of which the one with seed 1 is done."""
    jobs = plan_jobs(tmp_path, *([*tiny, "jobs=2", f"seed={seed}"] for seed in range(5)))
    jobs[1].directory.path.mkdir()
    jobs[1].build_result("finished").write_json(jobs[1].directory.result)
    return jobs


@pytest.fixture
def runner(jobs):
    with JobRunner(FakeExecutor(), quiet=True) as runner, runner.show_progress(len(jobs)):
        runner.allocate_workers(jobs, len(jobs), threads=None)
        yield runner


def test_stream_reports_done_job_before_drawing_next(runner, jobs):
    ended = []

    def iterate_jobs():
        for index, job in enumerate(jobs):
            assert ended == jobs[:index]
            yield job

    runner.run_stream(iterate_jobs(), lambda job, _: ended.append(job))
    assert (ended, runner.executor.started_seeds) == (jobs, [0, 2, 3, 4])


def test_batch_without_time_starts_one_stack_per_worker(runner, jobs):
    ended_seeds = []
    runner.run_batch(jobs, lambda job, _: ended_seeds.append(job.config.seed), lambda: False)
    assert (ended_seeds, runner.executor.started_seeds) == ([1, 0, 2], [0, 2])
