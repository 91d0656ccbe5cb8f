"""Comparing a conversion piece by piece.

A *piece* is a few steps of the reference, and the nodes of the graph that stand for them. The two
sides are cut where their values agree, so no names are needed, and any exporter will do.
"""
