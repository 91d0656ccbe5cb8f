"""What can be worked out about a piece only where the model is a torch model."""
