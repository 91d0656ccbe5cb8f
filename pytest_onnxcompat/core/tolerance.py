"""What an `onnx_tolerance` marker asks for."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from .text import name_matches, transform_matches


@dataclass(frozen=True)
class Tolerance:
    rtol: float | None = None
    atol: float | None = None
    min_cosine: float | None = None
    output: str | None = None
    axis: int | None = None
    min_agreement: float | None = None
    metric: Callable[[list[Any], list[Any]], Any] | None = None
    at_least: float | None = None
    transform: str | None = None

    def __post_init__(self) -> None:
        for key in ("rtol", "atol", "min_cosine", "min_agreement"):
            value = getattr(self, key)
            if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise ValueError(
                    f"{key} must be a finite number that is not negative, not {value!r}"
                )
        if (self.rtol is None) != (self.atol is None):
            raise ValueError("rtol and atol come together: give both, if only as 0")
        if (self.metric is None) != (self.at_least is None):
            raise ValueError("metric and at_least come together: give both")
        if self.rtol is None and not self.has_metrics:
            raise ValueError("give rtol and atol, or min_cosine, min_agreement or metric")
        for key in ("min_cosine", "min_agreement"):
            if (value := getattr(self, key)) is not None and not 0 < value <= 1:
                raise ValueError(f"{key} must be above 0 and at most 1, not {value}")
        has_use = self.min_cosine is not None or self.min_agreement is not None
        if self.axis is not None and not (type(self.axis) is int and has_use):
            raise ValueError(
                "axis is a whole number that goes with min_cosine or min_agreement, "
                f"not {self.axis!r}"
            )
        if self.metric is not None and not callable(self.metric):
            raise ValueError(
                f"metric must be a function of (actual, expected), not {self.metric!r}"
            )
        if self.metric and not (
            isinstance(self.at_least, int | float) and math.isfinite(self.at_least)
        ):
            raise ValueError(f"at_least must be a finite number, not {self.at_least!r}")
        if not isinstance(self.output, str | None):
            raise ValueError(f"output must be a name such as 'output_0', not {self.output!r}")
        if not isinstance(self.transform, str | None):
            raise ValueError(f"transform must be a name such as 'int8', not {self.transform!r}")

    @property
    def is_pooled(self) -> bool:
        """Whether any of it is judged over all the calls, and not call by call."""
        return (self.axis, self.min_agreement, self.metric) != (None, None, None)

    @property
    def has_metrics(self) -> bool:
        return self.is_pooled or self.min_cosine is not None

    def applies_to(self, output: str) -> bool:
        return self.output is None or name_matches(output, self.output)

    def is_for(self, transform: str | None) -> bool:
        return transform_matches(transform, self.transform)


@dataclass(frozen=True)
class NamedMetric:
    """Stands for a `metric=` function in a recording, which holds no code. It is never measured."""

    name: str
    is_plain: bool  # False for a lambda, a partial or a closure, which a name does not identify

    @staticmethod
    def of(function: Callable[..., Any]) -> NamedMetric:
        is_plain = inspect.isfunction(function) and function.__qualname__.isidentifier()
        return NamedMetric(function_name(function), is_plain)

    def __call__(self, *arguments: object) -> NoReturn:
        raise LookupError(f"a recording holds no code, and so no function {self.name}")


def function_name(function: object) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__)).replace("<lambda>", "metric")


def tolerance_for(output: str, tolerances: Sequence[Tolerance]) -> Tolerance | None:
    """The first tolerance that applies. They are ordered from the closest marker outwards."""
    return next((tolerance for tolerance in tolerances if tolerance.applies_to(output)), None)
