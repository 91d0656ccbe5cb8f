"""Explaining an unexpected failure: whose fault it is, where it lies, and how to reproduce it."""
