"""The option `shrinkage`: outputs ← constant + factor · (outputs − constant).

On a small or uninformative data set, the epoch with the best validation score can be far worse
than a constant on new samples. The factor is 1 wherever validation shows a clear gain.
"""

import math

import torch
from lightning import Trainer
from torch import Tensor, nn

from reglab.callbacks import score_split
from reglab.datamodule import DataModule
from reglab.learner import Learner
from reglab.storage.directories import Row
from reglab.storage.options import get_crossfit_name
from reglab.tasks import Task

# Log-likelihood ratios of the validation set against the constant, in nats.
GAIN_THRESHOLD, RAW_GAIN_THRESHOLD = 10.0, 30.0
EXPECTED_NULL_GAIN = 1.0  # roughly the gain from selecting an epoch and a factor on pure noise
MIN_PRIOR_SAMPLES = 2
MIN_OUTPUT_STD = 0.05  # the outputs keep their ranking, at a cost of at most 0.25% in the loss
CANDIDATE_FACTORS = torch.logspace(math.log10(0.02), 0, 24).tolist()
MIN_PROBABILITY = 1e-7


def shrink_outputs(
    trainer: Trainer, learner: Learner, data: DataModule, scores: Row
) -> tuple[float, Row]:
    """Choose the factor on the validation set, and apply it to the learner's output layer.

    Returns:
        The factor, and `scores` as they are after shrinking.
    """
    task, state, batches = learner.task, learner.training_state, data.val_dataloader()
    score_split(trainer, learner, batches, "val")  # sets `state.outputs` and `state.targets`
    constant = compute_constant_outputs(task, torch.from_numpy(task.for_loss(data.splits.train.y)))
    factor = select_factor(task, constant, state.outputs.cpu().float(), state.targets.cpu())
    if factor == 1:
        return 1, scores
    shrink_output_layer(learner.network.get_submodule("output"), constant, factor)
    updated = score_split(trainer, learner, batches, "val") | learner.weights.compute_statistics()
    # The optimism of a loss shrinks with the outputs. That of a ranking metric does not.
    if (crossfit := get_crossfit_name("val/loss")) in scores:
        updated[crossfit] = updated["val/loss"] + factor * (scores[crossfit] - scores["val/loss"])
    return factor, {name: updated.get(name, score) for name, score in scores.items()}


def compute_constant_outputs(task: Task, y: Tensor) -> Tensor:
    """Return the (outputs,) constant that minimises a built-in task's loss on the targets `y`."""
    if task.single_label:
        return y.bincount(minlength=task.n_outputs).div(len(y)).clamp(MIN_PROBABILITY).log()
    mean = y.double().mean(0).float()
    return mean.logit(MIN_PROBABILITY) if task.classes else mean


def select_factor(task: Task, constant: Tensor, outputs: Tensor, y: Tensor) -> float:
    """Return the maximum-likelihood factor, reduced by the fraction of its gain due to chance.

    For classification, the likelihood includes prior samples with the class frequencies, so that
    a few correct predictions do not justify full confidence. There are `MIN_PRIOR_SAMPLES` of
    them, or enough for one to lie outside the largest class.

    Args:
        task: Gives the loss.
        constant: (outputs,), from `compute_constant_outputs`.
        outputs: (n, outputs), the network's outputs on the validation set.
        y: The targets of that set, as the loss takes them.
    """
    deviations = outputs - constant
    prior = task.predictions(constant[None]).expand_as(outputs)
    minority_fraction = 1 - prior[0].max().item() if task.single_label else 1
    prior_count = max(MIN_PRIOR_SAMPLES, 1 / max(minority_fraction, 1 / len(y)))

    def compute_log_likelihood(factor: float, prior_samples: float = prior_count) -> float:
        shrunk = constant + factor * deviations
        loss = task.loss(shrunk, y).item()
        if task.classes:
            return -len(y) * loss - prior_samples * task.loss(shrunk, prior).item()
        return -len(y) / 2 * math.log(max(loss, 1e-30))  # Gaussian, with the variance fitted

    baseline = compute_log_likelihood(0)
    raw_gain = compute_log_likelihood(1, 0) - compute_log_likelihood(0, 0)
    if compute_log_likelihood(1) - baseline > GAIN_THRESHOLD or raw_gain > RAW_GAIN_THRESHOLD:
        return 1.0
    gain, best = max((compute_log_likelihood(x) - baseline, x) for x in CANDIDATE_FACTORS)
    if task.single_label:  # softmax ignores a common offset
        deviations = deviations - deviations.mean(1, keepdim=True)
    min_factor = MIN_OUTPUT_STD / max(deviations.square().mean().sqrt().item(), MIN_OUTPUT_STD)
    return max(best * (1 - EXPECTED_NULL_GAIN / max(gain, EXPECTED_NULL_GAIN)), min_factor)


@torch.no_grad()
def shrink_output_layer(layer: nn.Module, constant: Tensor, factor: float) -> None:
    """Shrink a linear layer in place. An ensemble's layer concatenates its members' outputs."""
    weight, bias = layer.get_parameter("weight"), layer.get_parameter("bias")
    weight.mul_(factor)
    bias.lerp_(constant.to(bias).repeat(len(bias) // len(constant)), 1 - factor)
