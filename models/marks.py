"""What the zoo's tests share."""

import pytest

BATCH = {0: "batch"}


def fixed_and_dynamic(dynamic_shapes, *gaps):
    """Parametrizes `shapes`. The gaps are those of the dynamic row."""
    rows = [pytest.param(None, id="fixed"), pytest.param(dynamic_shapes, id="dynamic", marks=gaps)]
    return pytest.mark.parametrize("shapes", rows)
