"""Everything that is written for people or tools to read. Imports neither torch nor NumPy."""
