"""Options such as `mixup_alpha`, which have no effect while their regulariser is off."""

from collections.abc import Sequence

from reglab.config.regularizers import PARAMETER_OWNERS
from reglab.config.schema import Config, load_defaults
from reglab.errors import Refusal
from reglab.storage.options import format_value


def reset_unused_parameters(config: Config) -> dict[str, float]:
    """Return the defaults of the unused parameters, so that a sweep over them gives one run."""
    unused = [key for key, owner in PARAMETER_OWNERS.items() if not getattr(config, owner)]
    return {key: float(load_defaults()[key]) for key in unused}


def require_used_parameters(configs: Sequence[Config]) -> None:
    """Raise `Refusal` if a parameter is set, and its regulariser is off in all of `configs`."""
    for key, owner in PARAMETER_OWNERS.items():
        values = {getattr(config, key) for config in configs} - {load_defaults()[key]}
        if values and not any(getattr(config, owner) for config in configs):
            raise Refusal(
                f"{key}={format_value(min(values))} has no effect with {owner}=0: set {owner} to "
                f"the probability that a sample is blended, such as 1, or set {key}=1"
            )
