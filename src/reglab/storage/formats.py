"""Versioning of stored files: older formats are migrated on reading, and newer ones rejected."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError, field_validator

from reglab.errors import Refusal, format_error
from reglab.files import write_text

FORMAT_VERSION = 3
TABLE_TARGET = "reglab.data.tables.source.table"

# Options added since format 1, each with the value that reproduces format 1's behaviour and that
# is excluded from a run's hash. A new option needs a line here unless it is off at 0 or false.
ADDED_OPTIONS: dict[str, Any] = {
    "loss": {"name": "auto"},
    "module": {"_target_": "reglab.learner.Learner", "name": "learner"},
    "metrics": {},
    "callback": {},
    "class_weight": None,
    "schedule": {},
    "members": 1,
    "embedding": "none",
    "embedding_size": 4,
    "frequency": 1,
    "category_embedding": 0,
    "beta2": 0.999,
    "shrinkage": False,
    "backbone_lr_factor": 1,
    "mixup_alpha": 1,
    "cutmix_alpha": 1,
}
ADDED_DATA_OPTIONS = {"task": "auto", "adapt": False, "folds": None, "group": None, "time": None}
ADDED_DATA_OPTIONS["stream"] = "auto"
# Options added since format 2 that only these data sources have. Their default is null.
ADDED_SOURCE_OPTIONS = {
    TABLE_TARGET: dict.fromkeys(["columns", "missing", "sheet", "encoding", "last_year"]),
    "reglab.data.image_folder.image_folder": dict.fromkeys(
        [
            "subdirectories",
            "labels",
            "image_column",
            "target",
            "columns",
            "missing",
            "sheet",
            "encoding",
        ]
    ),
}
# Import paths of format 1, with their current equivalents. A run's hash uses the old path.
MOVED_TARGETS = {
    f"reglab.training.schedules.{name}": f"reglab.schedules.{name}"
    for name in ("constant", "cosine", "warmup_linear")
}


def upgrade_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a stored config of any format to the current format."""
    new = _replace_targets(config, MOVED_TARGETS)
    if isinstance(data := new.get("data"), Mapping):
        data = _add_defaults(data, ADDED_DATA_OPTIONS)
        new["data"] = _add_defaults(data, _get_format_2_data(data))
    return _add_defaults(new, ADDED_OPTIONS)


def to_format_1(config: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `upgrade_config` as far as possible, so that a run has the same hash in every format."""
    old_targets = {new: old for old, new in MOVED_TARGETS.items()}
    old = _drop_defaults(_replace_targets(config, old_targets), ADDED_OPTIONS)
    if data := old.get("data"):
        old["data"] = _drop_defaults(data, ADDED_DATA_OPTIONS | _get_format_2_data(data))
    return old


def get_format_2_compatibility(data: Mapping[str, Any]) -> str | None:
    """Return `data.compatibility` for a run of format 1 or 2, or None if it inferred nothing."""
    return "0.2.0" if data.get("adapt") or data.get("_target_") == TABLE_TARGET else None


def _get_format_2_data(data: Mapping[str, Any]) -> dict[str, Any]:
    added = ADDED_SOURCE_OPTIONS.get(data.get("_target_", ""), {})
    return added | {"compatibility": get_format_2_compatibility(data)}


def _replace_targets(config: Mapping[str, Any], paths: Mapping[str, str]) -> dict[str, Any]:
    def replace_value(key: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return _replace_targets(value, paths)
        return paths.get(str(value), value) if key == "_target_" else value

    return {key: replace_value(key, value) for key, value in config.items()}


def _add_defaults(options: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {**options, **{k: v for k, v in defaults.items() if k not in options}}


def _drop_defaults(options: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in options.items() if k not in defaults or v != defaults[k]}


class NewerFormatError(Refusal):
    """A later version wrote the file. Unlike a corrupt file, it must never be overwritten."""


def check_format(version: int, path: Path) -> None:
    """Raise `NewerFormatError` if `version`, the format of the file `path`, is too new to read."""
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format {version}; this reglab reads {FORMAT_VERSION}, so upgrade it"
        )


def _format_parse_error(error: Exception) -> str:
    """Return `error` as one line. Of a validation error, only the first invalid field is shown."""
    if not isinstance(error, ValidationError):
        return format_error(error)
    details = error.errors()[0]
    return f"{'.'.join(map(str, details['loc']))!r}: {details['msg']}"


class VersionedModel(BaseModel):
    """The content of a JSON file that records its format version."""

    format: int = FORMAT_VERSION

    @classmethod
    def read_json(cls, path: Path) -> Self:
        """Read `path` and migrate it to the current format. Raise `Refusal` if it is invalid."""
        try:
            content = json.loads(path.read_bytes())
            check_format(content["format"], path)
            content.setdefault("first_format", content["format"])
            return cls.model_validate(content | {"format": FORMAT_VERSION})
        except NewerFormatError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            reason = _format_parse_error(error)
            raise Refusal(f"Cannot parse {path} as {cls.__name__}: {reason}") from error

    def write_json(self, path: Path, indent: int | None = 2) -> None:
        """Write the model to `path` atomically. With `indent=None`, it takes one line."""
        write_text(path, self.model_dump_json(indent=indent) + "\n")


class StoredStudy(VersionedModel):
    """A file that describes a whole output directory.

    Attributes:
        first_format: The format of the version that created it, whose defaults still apply.
    """

    first_format: int = FORMAT_VERSION


class StoredWithConfig(VersionedModel):
    """A file with a run's config, which is migrated to the current format on validation."""

    config: dict[str, Any]

    @field_validator("config")
    @classmethod
    def _upgrade_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        return upgrade_config(config)
