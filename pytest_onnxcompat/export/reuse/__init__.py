"""Reusing the export of an earlier run. Start in `cached.py`."""
