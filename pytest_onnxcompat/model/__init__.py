"""The user's torch model: what a test asks of it, and what eager torch makes of that."""
