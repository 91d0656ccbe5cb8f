"""The search for more inputs for one export. Start in `automatic.py`."""
