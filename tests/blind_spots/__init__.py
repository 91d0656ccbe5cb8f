"""Conversions that are right on their example and wrong elsewhere, and healthy look-alikes.

Each is a function that returns the arguments of `check`. A fault comes with words of its message.
"""

from tests.blind_spots import branches, floats, healthy, integers, pieces, sizes, starred, state
from tests.blind_spots.tables import FAULTY, HEALTHY, STARRED, differs

__all__ = ["FAULTY", "HEALTHY", "STARRED", "differs"]
# Importing these fills the tables.
_KINDS = (branches, floats, healthy, integers, pieces, sizes, starred, state)
