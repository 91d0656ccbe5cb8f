"""Where exports are kept, so that the backends of one test can share them."""

from __future__ import annotations

import shutil
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from ..core.result import StageError

T = TypeVar("T")
# A test's items normally run back to back. This bounds the disk where they do not, or where
# some of them run in another process.
_TESTS_KEPT = 8


@dataclass(frozen=True)
class _Shelf:
    """What has been made for one test."""

    folder: Path
    results: dict[str, Any] = field(default_factory=dict)
    locks: dict[str, threading.Lock] = field(default_factory=dict)  # held while a result is made


class ExportStore:
    """Safe for threads: each result is made once, and different ones at the same time."""

    def __init__(self) -> None:
        self._tests: dict[str, _Shelf] = {}
        self._lock = threading.RLock()
        #: The tests with a single item in this run, whose exports there is nobody to share with.
        self.alone: set[str] = set()

    def obtain(self, test: str, key: str | None, make: Callable[[Path], T]) -> T:
        """What `make` gives or raises, given an empty folder. A key of None is never shared."""
        shelf = self._shelf(test)
        folder, results = shelf.folder, shelf.results
        if key is None:
            return make(Path(tempfile.mkdtemp(dir=folder)))
        with self._lock:
            making = shelf.locks.setdefault(key, threading.Lock())
        with making:
            if key not in results:
                try:
                    results[key] = make(Path(tempfile.mkdtemp(dir=folder)))
                except StageError as error:
                    results[key] = StageError(*error.faults)  # without frames that hold the model
        if isinstance(results[key], StageError):
            raise StageError(*results[key].faults)
        result: T = results[key]
        return result

    def release(self, test: str) -> None:
        with self._lock:
            if shelf := self._tests.get(test):
                shutil.rmtree(shelf.folder, ignore_errors=True)
                del self._tests[test]  # last, so that `close` finishes what an interruption left

    def close(self) -> None:
        for test in list(self._tests):
            self.release(test)

    def _shelf(self, test: str) -> _Shelf:
        with self._lock:
            shelf = self._tests.pop(test, None)
            self._tests[test] = shelf or _Shelf(Path(tempfile.mkdtemp(prefix="onnxcompat-")))
            for oldest in list(self._tests)[:-_TESTS_KEPT]:
                self.release(oldest)
            return self._tests[test]


@dataclass(frozen=True)
class Shared:
    """One check's part of the store. Nothing is shared until it has been identified.

    Items share the export of the check with the same row, never that of another check: two models
    can be equal in all that we can see, and still export differently.
    """

    store: ExportStore
    test: str
    row: str | None  # None for a check that must not share
    key: str | None = None

    def identified(self, fingerprint: Callable[[], str | None]) -> Shared:
        digest = self.row and self.test not in self.store.alone and fingerprint()
        return replace(self, key=f"{self.row} {digest}" if digest else None)

    def within(self, transform: str | None) -> Shared:
        """For what is made of the export, and differs with its transform."""
        return replace(self, key=self.key and f"{self.key} after {transform}")

    def obtain(self, what: str, make: Callable[[Path], T]) -> T:
        return self.store.obtain(self.test, self.key and f"{self.key} {what}", make)

    def remember(self, question: str, answer: Callable[[], T]) -> T:
        """Work out an answer about the export once, for all the backends that share it."""
        return self.obtain(question, lambda _: answer()) if self.key else answer()
