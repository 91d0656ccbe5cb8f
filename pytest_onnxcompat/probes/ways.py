"""What a search asked of the model, as far as a later run must ask it again before reusing it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

MOST_BYTES = 256 << 20  # of inputs. More would push the exports out of the cache
# It takes the search, calls the model on its keyword `tensors`, and can be pickled.
Question = partial[Any]


@dataclass
class Ways:
    """One question and its answer for each way through the model's code."""

    answers: dict[Hashable, tuple[Question, object]] = field(default_factory=dict)
    size: int = 0  # of their inputs. Past the limit, further answers are dropped to save memory
    _counted: set[int] = field(default_factory=set)

    def add(self, way: Hashable, ask: Question, answer: object) -> None:
        if way in self.answers or self.size > MOST_BYTES:
            return
        self.answers[way] = ask, answer
        new = {
            id(t): t.nbytes for t in ask.keywords["tensors"].values() if id(t) not in self._counted
        }
        self._counted.update(new)
        self.size += sum(new.values())
