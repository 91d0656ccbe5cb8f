"""The zoo: plain torch models, and beside them the tests that check their conversions."""
