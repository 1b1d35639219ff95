"""Pretrained models: hub access, image and text towers, and language models."""

import os

# huggingface_hub reads this variable at import time.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
