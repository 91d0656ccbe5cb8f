"""Calling a model in eager torch, and leaving it as it was found."""
