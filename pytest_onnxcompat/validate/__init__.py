"""What a graph has lost of its model: an input, a dynamic axis, or state."""
