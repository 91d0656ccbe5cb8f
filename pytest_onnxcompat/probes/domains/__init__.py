"""The values that each input can take, as far as its example and its use show."""
