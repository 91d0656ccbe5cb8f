"""A run's folder: one JSON file for each round, column and architecture, so that it can resume."""

import json
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Results:
    folder: Path
    round: str = "first"

    def get(self, column, name):
        path = self._path(column, name)
        return json.loads(path.read_text()) if path.exists() else None

    def put(self, column, name, row):
        (path := self._path(column, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"name": name, **row}, indent=1))
        print(f"{self.round}: {name} on {column}: {row['result']}", flush=True)

    def column(self, column):
        paths = sorted((self.folder / self.round / column).glob("*.json"))
        return {row["name"]: row for row in (json.loads(path.read_text()) for path in paths)}

    def evidence(self, name):
        return self.folder / "evidence" / name

    def _path(self, column, name):
        return self.folder / self.round / column / f"{name.replace('/', '-')}.json"


def is_exported(row):
    """Whether its graph got as far as a backend."""
    if row["result"] == "fail":
        return row["stage"] not in (None, "reference", "export", "validate")
    return row["result"] != "left out"
