"""Conversions that were written after public reports of silent faults."""
