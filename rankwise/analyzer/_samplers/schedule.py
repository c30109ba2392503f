"""How a curriculum's difficulty rises with the step. The settings and the formulas are DeepSpeed's."""

import bisect
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from rankwise._common.errors import InputError
from rankwise._common.words import suggest

CustomSchedule = Callable[[int], float]
Model = TypeVar("Model", bound=BaseModel)


def _number(value: object) -> object:
    """An int if the value is whole, since large integers must stay exact and lengths are used in slices."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real | str):
        raise ValueError("expected a number")
    if isinstance(value, numbers.Integral):
        return int(value)
    try:
        number = float(value)
    except ValueError:
        raise ValueError("expected a number") from None
    if not math.isfinite(number):
        raise ValueError("expected a finite number")
    return int(number) if number.is_integer() else number


Number = Annotated[int | float, BeforeValidator(_number)]
Count = Annotated[int, BeforeValidator(_number), Field(ge=1)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


def validated(model: type[Model], values: object, place: str) -> Model:
    if not isinstance(values, Mapping):
        raise InputError(f"{place} is {values!r:.80}; expected a block of settings.")
    for key in values if issubclass(model, Strict) else ():
        if key not in model.model_fields:
            raise InputError(f"{place}: {key!r} is not a setting. {suggest(str(key), model.model_fields)}")
    try:
        return model.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        key = first["loc"][0]
        if first["type"] == "missing":
            raise InputError(f"{place} lacks {key}.") from None
        reason = first["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
        raise InputError(f"{place}: {key} is {values[key]!r:.80}; {reason}.") from None


class Settings(Strict):
    """The keys of one metric that say how its difficulty rises."""

    difficulty_type: Literal["value", "percentile"]
    min_difficulty: Number
    max_difficulty: Number
    schedule_type: Literal["fixed_linear", "fixed_root", "fixed_discrete", "custom"]
    schedule_config: dict[str, Any] = {}


class _Parameters(Strict):
    total_curriculum_step: Count | None = None
    difficulty_step: Annotated[Number, Field(gt=0)] = 1
    root_degree: Annotated[Number, Field(gt=0)] | None = None
    difficulty: list[Number] | None = None
    max_step: list[Count] | None = None


_REQUIRED = {
    "fixed_linear": ["total_curriculum_step"],
    "fixed_root": ["total_curriculum_step", "root_degree"],
    "fixed_discrete": ["difficulty", "max_step"],
    "custom": [],
}


class Schedule:
    """Called with an optimizer step, counted from 1, it gives the difficulty."""

    def __init__(self, settings: Settings, custom: CustomSchedule | None, place: str) -> None:
        self._kind, self._custom, self.place = settings.schedule_type, custom, place
        self._least, self._most = settings.min_difficulty, settings.max_difficulty
        if self._least > self._most:
            raise InputError(f"{place}: min_difficulty {self._least} is above max_difficulty {self._most}.")
        if self._kind == "custom" and not callable(custom):
            raise InputError(
                f"{place} has a custom schedule. Pass a function of the step as custom_schedule."
            )
        if self._kind != "custom" and custom is not None:
            raise InputError(f"{place} has schedule_type {self._kind!r}. custom_schedule needs 'custom'.")
        given = {} if self._kind == "custom" else settings.schedule_config
        self._given = validated(_Parameters, given, f"{place}, in schedule_config")
        for key in _REQUIRED[self._kind]:
            if getattr(self._given, key) is None:
                raise InputError(f"{place}: the {self._kind} schedule needs {key} in schedule_config.")
        if self._kind == "fixed_discrete":
            self._check_lists(self._given.difficulty or [], self._given.max_step or [])

    def _check_lists(self, levels: list[float], steps: list[int]) -> None:
        if len(levels) != len(steps) + 1:
            raise InputError(
                f"{self.place}: difficulty has {len(levels)} entries and max_step has {len(steps)}. "
                "max_step needs one fewer, because the last difficulty lasts until training ends."
            )
        if levels != sorted(levels) or steps != sorted(steps) or levels[-1] > self._most:
            raise InputError(
                f"{self.place}: difficulty is {levels} and max_step is {steps}. Both must rise, and "
                f"difficulty must not exceed max_difficulty, which is {self._most}."
            )

    def __call__(self, step: int) -> float:
        given = self._given
        if self._custom is not None:
            return min(self._ask(self._custom, step), self._most)
        if self._kind == "fixed_discrete":
            assert given.difficulty is not None
            return given.difficulty[bisect.bisect_left(given.max_step or [], step)]
        assert given.total_curriculum_step is not None
        degree = given.root_degree if self._kind == "fixed_root" and given.root_degree else 1
        share = (step / given.total_curriculum_step) ** (1 / degree)
        level, unit = share * (self._most - self._least) + self._least, given.difficulty_step
        multiple = max(_multiples(level, unit), -_multiples(-self._least, unit))
        return min(round(multiple * unit, 12), self._most)

    def _ask(self, custom: CustomSchedule, step: int) -> float:
        level = custom(step)
        if not isinstance(level, numbers.Real) or math.isnan(level):
            raise InputError(f"{self.place}: custom_schedule({step}) is {level!r:.80}; expected a number.")
        return int(level) if isinstance(level, numbers.Integral) else float(level)


def _multiples(level: float, unit: float) -> int:
    """How often `unit` fits into `level`. In floats, 0.1 would fit into 0.3 only twice."""
    return math.floor(level) // unit if isinstance(unit, int) else math.floor(round(level / unit, 9))
