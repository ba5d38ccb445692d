"""Reusable pydantic field types, each with a message that states its constraint."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, WrapValidator
from pydantic.functional_validators import ModelWrapValidatorHandler

from reglab.errors import Refusal


def describe_as(description: str) -> WrapValidator:
    """Return a validator that reports any failure as "must be `description`".

    Without it, pydantic reports one error for each member of a union.
    """

    def validate_value(value: Any, handler: ModelWrapValidatorHandler[Any]) -> Any:
        try:
            return handler(value)
        except ValueError:
            raise ValueError(f"must be {description}") from None

    return WrapValidator(validate_value)


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError
    return value


def _to_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def resolve_path(path: Any) -> str | None:
    """Return `path` as an absolute path, with `~` expanded. None is returned unchanged."""
    if path == "":  # an unset shell variable, which would resolve to the working directory
        raise ValueError
    return None if path is None else str(Path(str(path)).expanduser().resolve())


def flatten_keys(node: Any) -> Any:
    """Convert `{a: {b: x}}` to `{a.b: x}`."""
    if not isinstance(node, Mapping):
        return node
    flat: dict[str, Any] = {}
    for key, value in node.items():
        inner = flatten_keys(value) if isinstance(value, Mapping) else {"": value}
        flat |= {f"{key}.{name}".removesuffix("."): leaf for name, leaf in inner.items()}
    return flat


NonNegativeNumber = Annotated[float, BeforeValidator(_reject_bool), Field(ge=0, le=1e30)]
NonNegativeInteger = Annotated[int, BeforeValidator(_reject_bool), Field(ge=0, lt=2**63)]
Count = Annotated[
    NonNegativeInteger, Field(ge=1, le=10**9), describe_as("an integer from 1 to 1e9")
]
SmallCount = Annotated[NonNegativeInteger, Field(le=32), describe_as("an integer from 0 to 32")]
PositiveNumber = Annotated[NonNegativeNumber, Field(gt=0)]
Strength = Annotated[NonNegativeNumber, describe_as("a finite number, 0 or more")]
UnitInterval = Annotated[NonNegativeNumber, Field(le=1), describe_as("a number from 0 to 1")]
BelowOne = Annotated[NonNegativeNumber, Field(lt=1), describe_as("at least 0 and less than 1")]
Boolean = Annotated[bool, describe_as("true or false")]
_SIZE_DESCRIPTION = "a number of samples, a fraction between 0 and 1, or null"
SplitSize = Annotated[
    Count | Annotated[NonNegativeNumber, Field(gt=0, lt=1)] | None, describe_as(_SIZE_DESCRIPTION)
]
AbsolutePath = Annotated[str | int | None, AfterValidator(resolve_path), describe_as("a path")]
Disabled = Annotated[StrictBool, Field(le=0)]  # only false
TestSize = Annotated[Disabled | SplitSize, describe_as(_SIZE_DESCRIPTION)]  # false: no test set
Column = Annotated[
    Disabled | Annotated[str | int | None, BeforeValidator(_reject_bool)],
    describe_as("a name, auto or false"),
]
Auto = Literal["auto"]
BooleanOrAuto = Annotated[bool | Auto, describe_as("true, false or auto")]
AutoOrFalse = Annotated[Auto | Literal[False], describe_as("auto or false")]
OptionMapping = Annotated[dict[str, Any] | None, describe_as("a mapping such as {dropout:0}")]
OptionNames = Annotated[
    list[str], BeforeValidator(_to_list), describe_as("a list of options, such as [model]")
]
Widths = Annotated[list[Count], BeforeValidator(_to_list), describe_as("a list of widths")]
ScheduleFactors = Annotated[
    Annotated[list[UnitInterval], Field(min_length=2)] | str,
    describe_as("factors from 0 to 1, such as [0,1] to rise or [1,0] to fall, or a function name"),
]
Schedules = Annotated[dict[str, ScheduleFactors], BeforeValidator(flatten_keys)]


def parse_image_size(size: int | Sequence[int], option: str) -> tuple[int, int]:
    """Return a side length or [height, width] as (height, width). Errors name `option`."""
    sides = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(sides) != 2 or not all(type(side) is int and side > 0 for side in sides):
        raise Refusal(f"{option}={size}: give a side in pixels, such as 32, or [height,width]")
    return sides[0], sides[1]
