"""Work that is kept: on disk for later runs, and within a run for a test's other backends."""
