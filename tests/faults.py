"""Components that observe a job or inject a fault. Worker processes import them by name."""

import os
import random
import signal
import time
from multiprocessing import parent_process
from pathlib import Path

import numpy as np
import psutil
import torch
from lightning import Callback
from torch import distributed
from torchmetrics import Metric

from reglab.regularizers.penalty import Penalty
from reglab.training import saver

KILL = getattr(signal, "SIGKILL", signal.SIGTERM)  # on Windows, SIGTERM kills


class Fault(Penalty):
    """Injects the fault `kind` (raise, rank1, die or diverge), unless the file `unless` exists."""

    def __init__(self, kind, unless):
        super().__init__()
        self.kind = None if Path(unless).exists() else kind

    def forward(self, step):
        if self.kind == "raise" or (self.kind == "rank1" and distributed.get_rank() == 1):
            raise RuntimeError("injected fault")
        if self.kind == "die":
            os.kill(os.getpid(), KILL)
        return step.loss * (float("nan") if self.kind == "diverge" else 0)


class Memory(Penalty):
    """Logs the memory of its process, in megabytes."""

    def forward(self, step):
        return step.loss.new_tensor(psutil.Process().memory_info().rss / 1e6)


class RandomPenalty(Penalty):
    """Samples from every global generator, when it is built and when it is used."""

    def __init__(self):
        super().__init__()
        self.scale = torch.rand(()).item()

    def forward(self, step):
        return step.loss * self.scale * random.random() * np.random.rand()


class MaskRecorder(Penalty):
    """Writes this rank's first dropout mask to a file in `directory`."""

    def __init__(self, directory):
        super().__init__()
        self.directory = directory

    def forward(self, step):
        path = Path(self.directory, f"rank{distributed.get_rank()}")
        if not path.exists():
            path.write_text(str(step.network.dropout1(step.loss.new_ones(64)).tolist()))
        return step.loss * 0


class DiesOnce(Callback):
    """Saves every epoch, and sends the signal `number` after `epoch` epochs, only once."""

    def __init__(self, epoch, number=KILL):
        self.epoch = epoch
        self.number = number

    def on_train_epoch_start(self, trainer, learner):
        saver.SAVE_INTERVAL = 0
        path = Path(trainer.default_root_dir, "died")
        if trainer.is_global_zero and trainer.current_epoch == self.epoch and not path.exists():
            path.touch()
            # Any other signal is a scheduler's warning, meant for the job's main process.
            target = os.getpid() if self.number == KILL else parent_process().pid
            os.kill(target, self.number)
            time.sleep(60)


class CountsSamples(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("n", torch.tensor(0), dist_reduce_fx="max")

    def update(self, predictions, targets):
        self.n += len(targets)

    def compute(self):
        return self.n


class SkipsALayer(torch.nn.Module):
    """Skips a layer in every odd step, as stochastic depth may."""

    def __init__(self, in_features, out_features):
        super().__init__()
        self.main, self.extra = (torch.nn.Linear(in_features, out_features) for _ in range(2))
        self.calls = 0

    def forward(self, x):
        self.calls += self.training
        return self.main(x.flatten(1)) + (0 if self.calls % 2 else self.extra(x.flatten(1)))


class ResourceRecorder(Callback):
    """Writes the thread count and the visible GPUs of each rank to a file."""

    def on_train_start(self, trainer, learner):
        path = Path(trainer.default_root_dir, f"rank{trainer.global_rank}")
        path.write_text(f"{torch.get_num_threads()} [{os.environ.get('CUDA_VISIBLE_DEVICES')}]")


class Growing(Penalty):
    def forward(self, step):
        return step.loss * step.progress
