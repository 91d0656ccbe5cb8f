"""The user's torch model: a test's request, and the reference results from eager torch."""
