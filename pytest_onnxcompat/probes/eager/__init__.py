"""The search's side of a torch model: running, admitting and steering it in eager torch."""
