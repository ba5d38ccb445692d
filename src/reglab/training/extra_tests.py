"""Scoring a run's selected weights on the test sets of `shift` and `data.extra_tests`."""

import math
from contextlib import nullcontext

from reglab.data.splits import Splits
from reglab.errors import Refusal, format_error
from reglab.learner import Learner
from reglab.seeds import derive_seed, use_seed
from reglab.storage.directories import ExtraJackknives, Result, Row, lock_directory
from reglab.training import build
from reglab.training.checkpoints import load_checkpoint
from reglab.training.job import Job, Placement
from reglab.training.references import save_references
from reglab.training.resampling import SplitOutputs, compute_jackknife
from reglab.training.trainer import build_trainer


def score_extra_tests(
    job: Job, placement: Placement, result: Result, learner: Learner, splits: Splits
) -> Row:
    """Return the scores on each extra test set that `result` lacks, and record its checksum there.

    A separate trainer runs the learner's `test_step`, so the run's callbacks and loggers see only
    its main test set. The jackknives are written to the run directory.

    Args:
        learner: It has the selected weights.
        splits: The run's splits, with its raw inputs.
    """
    if not (names := job.find_unscored_tests(result)):
        return {}
    config, path = job.config, job.directory.extra_jackknives
    trainer = build_trainer(config, job.directory.path, slot=placement.slot)
    scores, jackknives = {}, {}
    for name, checksum, test_splits in job.iterate_extra_tests(splits, names):
        data = build.build_data_module(config, test_splits, build.build_augmentations(config))
        if config.freeze is True:
            from reglab.training.features import replace_images_by_features

            data = replace_images_by_features(
                config, learner.network.cpu(), data, trainer, ["test"]
            )
        with use_seed(derive_seed(config.seed, "extra test"), trainer.strategy.root_device):
            (logged,) = trainer.test(learner, data, verbose=False)
        for key, value in {**logged, **learner.training_state.scores}.items():
            if key.startswith("test/"):
                scores[f"test_{name}{key.removeprefix('test')}"] = value
        if trainer.is_global_zero:
            jackknives[name] = compute_jackknife(SplitOutputs.from_learner(learner), test_splits)
        result.extra_tests[name] = checksum
    if trainer.is_global_zero:
        stored = ExtraJackknives.read_json(path).by_name if path.exists() else {}
        ExtraJackknives(by_name=stored | jackknives).write_json(path, None)
    return scores


def score_finished_run(job: Job, placement: Placement) -> Result:
    """Add the extra test scores that a finished run lacks, from its `best.ckpt`.

    If that fails, the returned result says so, and the stored one is unchanged.
    """
    stored = job.directory.read_result()
    result = stored.model_copy(deep=True)
    try:
        with nullcontext() if placement.rank else lock_directory(job.directory.path):
            job.check_data()
            splits = job.data_store.pop_splits(job.config)
            learner = _load_learner(job, splits)
            if job.fits_references and placement.rank == 0:
                save_references(job, learner, splits, placement.threads)
            stale = tuple(f"test_{name}/" for name in job.find_unscored_tests(stored))
            metrics = {k: x for k, x in stored.metrics.items() if not k.startswith(stale)}
            scores = score_extra_tests(job, placement, result, learner, splits)
            metrics |= {name: score for name, score in scores.items() if math.isfinite(score)}
            result.metrics = dict(sorted(metrics.items()))
            if placement.rank == 0:
                result.write_json(job.directory.result)
    except Exception as error:
        if placement.rank:
            raise
        message = f"cannot score the extra test sets: {format_error(error)}"
        return stored.model_copy(update={"status": "failed", "message": message})
    return result


def _load_learner(job: Job, splits: Splits) -> Learner:
    """Penalties are not restored: they score nothing, and may create their state in `setup`."""
    config = job.config
    data = build.build_data_module(config, splits, build.build_augmentations(config))
    learner = build.build_learner(config, data.task, data.splits.encoder, splits.train)
    learner.training_state.logs_scores = False
    weights = load_checkpoint(job.directory.best)["state_dict"]
    weights = {key: x for key, x in weights.items() if not key.startswith("penalties.")}
    missing_keys, _ = learner.load_state_dict(weights, strict=False)
    if missing := [key for key in missing_keys if not key.startswith("penalties.")]:
        raise Refusal(f"{job.directory.best} lacks {missing[0]}")
    return learner
