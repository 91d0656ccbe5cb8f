"""Decides a cell's status from its faults, the gap markers and the baseline."""
