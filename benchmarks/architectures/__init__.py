"""Architectures from transformers and timm, picked by a hash of their names."""

import os

# All weights are random. A few default configurations would still ask the hub for a part.
os.environ["HF_HUB_OFFLINE"] = "1"
