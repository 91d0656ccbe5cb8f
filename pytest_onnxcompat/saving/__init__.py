"""Saving the graphs that passed.

The process that makes a check puts a copy aside (`staging.py`). The one that sees the whole run
decides (`run.py`), and moves the copy to where it belongs (`place.py`).
"""
