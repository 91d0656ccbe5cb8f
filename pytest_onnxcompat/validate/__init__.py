"""Whether a graph lacks an input, a dynamic axis or state that its model has."""
