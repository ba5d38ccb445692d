"""Early stopping, built on Lightning's. `training/selection.py` keeps the best weights."""

import math

from lightning import LightningModule, Trainer
from lightning.pytorch import callbacks


class EarlyStopping(callbacks.EarlyStopping):
    """Stops training once the validation score has not improved for `patience` epochs.

    Args:
        patience: In epochs. Lightning's counts validations.
        val_every: Epochs between validations.
        monitor: The validation score, such as `val/acc`.
        maximize: Whether a higher score is better.
    """

    def __init__(self, patience: int, val_every: int, monitor: str, maximize: bool) -> None:
        super().__init__(
            monitor,
            patience=math.ceil(patience / val_every),
            mode="max" if maximize else "min",
            check_finite=False,  # an undefined score counts as no improvement
            check_on_train_epoch_end=False,
        )

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Ignore a stop before `min_epochs`: Lightning keeps it even if the score recovers."""
        was_stopping = trainer.should_stop
        super().on_validation_end(trainer, pl_module)
        is_too_early = trainer.current_epoch + 1 < (trainer.min_epochs or 0)
        if is_too_early or trainer.global_step < (trainer.min_steps or 0):
            trainer.should_stop = was_stopping
