"""Observing one eager run, to learn what another input could make the model do."""
