"""Reusing the export of an earlier run. Start in `cached.py`."""


class NotReusable(Exception):
    """Says why a model has to be exported afresh, in words for the summary."""
