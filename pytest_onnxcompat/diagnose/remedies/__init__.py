"""Remedies: changes to a failed check, each tried by running the whole check again with it."""
