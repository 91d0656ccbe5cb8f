"""Making candidate inputs: other values, other sizes, and the other side of each decision."""
