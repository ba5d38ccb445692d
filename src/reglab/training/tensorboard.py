"""TensorBoard, with paired charts, histograms, images and a working HParams tab."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.struct_pb2 import Value
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.hparams import api_pb2, metadata
from torch.utils.tensorboard.summary import custom_scalars

from reglab.networks.introspection import Histogram
from reglab.storage import hparams

CHARTS = {
    "train and validation": {
        "loss": ["Multiline", ["train/loss", "val/loss"]],
        "accuracy": ["Multiline", ["train/acc", "val/acc"]],
    },
    "weights": {"L2 norm by layer": ["Multiline", ["weights/norm/.*"]]},
}
SESSION_STATUSES = {"finished": api_pb2.STATUS_SUCCESS, "diverged": api_pb2.STATUS_FAILURE}


class TensorBoard(TensorBoardLogger):
    """Logs to TensorBoard. A resumed run keeps its earlier events, and writes no duplicates.

    Args:
        save_dir: The run directory, where the event files go.
    """

    def __init__(self, save_dir: str) -> None:
        super().__init__(save_dir, name="", version="", default_hp_metric=False)
        self._curve_tags: list[str] = []
        self._histogram_epochs: set[int] = set()
        self._written_events = {
            (value.tag, event.step)
            for file in Path(save_dir).glob("events.out.tfevents.*")
            for event in LegacyEventFileLoader(str(file)).Load()
            for value in event.summary.value
        }
        self._write_summary(custom_scalars(CHARTS))

    def log_metrics(
        self, metrics: Mapping[str, Any], step: int | None = None, wall_time: float | None = None
    ) -> None:
        """Write one event for all `metrics`, where Lightning's logger writes one per value.

        The main curves are repeated under `curves/`, because TensorBoard opens with the groups that
        sort first, and `final/` has only single points. `wall_time` is a Unix time, by default now.
        """
        if any(isinstance(value, dict) for value in metrics.values()):
            super().log_metrics(metrics, step)
            return
        scalars = dict(metrics)
        for tag in self._curve_tags:
            if tag in metrics:
                split, _, name = tag.partition("/")
                scalars[f"curves/{name}_{split}"] = metrics[tag]
        values = [Summary.Value(tag=tag, simple_value=float(x)) for tag, x in scalars.items()]
        self._write_summary(Summary(value=values), step, wall_time)

    def log_hyperparams(self, params: Any, *_: Any, **__: Any) -> None:
        if "data" not in params:  # from `save_hyperparameters`; the config already has these
            return
        self._curve_tags = ["train/loss", "train/acc", "val/loss", params["monitor"]]
        values = {
            name: Value(string_value=x) if isinstance(x, str) else Value(number_value=x)
            for name, x in hparams.to_hparams(params).items()
        }
        self._write_session(metadata.SESSION_START_INFO_TAG, session_start_info={"hparams": values})

    def log_status(self, status: str) -> None:
        """Log a final status. TensorBoard keeps the first one, so a resumable run logs none."""
        if status in SESSION_STATUSES:
            end_info = {"status": SESSION_STATUSES[status]}
            self._write_session(metadata.SESSION_END_INFO_TAG, session_end_info=end_info)

    def log_histograms(
        self, by_epoch: Mapping[int, Mapping[str, Histogram]], wall_times: Mapping[int, float]
    ) -> None:
        """Log the weight histograms of each layer, for the epochs that are not yet logged."""
        for epoch in sorted(by_epoch.keys() - self._histogram_epochs):
            values = []
            for layer, (low, high, counts) in by_epoch[epoch].items():
                limits = np.linspace(low, high, len(counts) + 1)[1:].tolist()
                histogram = HistogramProto(
                    min=low, max=high, num=sum(counts), bucket_limit=limits, bucket=counts
                )
                values.append(Summary.Value(tag=f"weights/{layer}", histo=histogram))
            self._write_summary(Summary(value=values), epoch, wall_times.get(epoch))
        self._histogram_epochs = set(by_epoch)

    def log_png(self, tag: str, png: bytes, step: int | None = None) -> None:
        """Log an encoded image as it is. `add_image` would resample and encode it again."""
        width, height = Image.open(io.BytesIO(png)).size
        image = Summary.Image(height=height, width=width, encoded_image_string=png)
        self._write_summary(Summary(value=[Summary.Value(tag=tag, image=image)]), step)

    def _write_session(self, tag: str, **info: Any) -> None:
        self._write_summary(hparams.build_hparams_summary(tag, **info))

    def _write_summary(
        self, summary: Any, step: int | None = None, wall_time: float | None = None
    ) -> None:
        if values := [x for x in summary.value if (x.tag, step or 0) not in self._written_events]:
            self.experiment.file_writer.add_summary(Summary(value=values), step, wall_time)

    def save(self) -> None:
        self.experiment.flush()

    def finalize(self, status: str) -> None:
        self.save()

    def close(self, status: str) -> None:
        """Close the event file. `finalize` leaves it open for the test scores."""
        self.experiment.close()
