"""Running a recording on one backend, and comparing what it gives. Needs no torch."""
