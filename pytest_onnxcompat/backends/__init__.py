"""The runtimes, and the worker processes that they run in."""
