"""A built-in backend as source code that needs only its runtime, for a reproducer or a remedy.

The backend's module has a function `_load(path, feed, enter, **options)`, made of the functions
that the backend itself calls. It is printed with all that it uses.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from ..core.result import Cell
from ..core.source import standalone
from .base import Backend, Feed
from .builtin import BuiltinBackend, is_our_own

_LOAD = '''\
from {module} import _load

def load(path, feed, enter=lambda stage: None):
    """Build the graph for such a feed. Returns a function from a feed to a list of arrays."""
    return _load(
        str(path),
        feed,
        enter,
{options}    )
'''


def load_source(backend: Backend, cell: Cell, feeds: Sequence[Feed] = ()) -> str | None:
    """A module that defines `load(path, feed)`. None if the class is a project's own."""
    if not isinstance(backend, BuiltinBackend) or not is_our_own(backend):
        return None
    # As JSON's types and through `ascii`, so that no option can be code.
    options = json.loads(json.dumps(backend._load_options(cell, feeds), default=_plain))
    lines = "".join(f"        {name}={value!a},\n" for name, value in options.items())
    source = standalone(_LOAD.format(module=type(backend).__module__, options=lines))
    return source.partition("\n")[2].lstrip()  # without `__future__`, since it follows other code


def _plain(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else str(value)
