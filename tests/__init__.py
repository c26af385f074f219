"""The tests. This runs before huggingface_hub is imported, which reads the variable once."""

import os

# TRL would report each trainer that is made.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
