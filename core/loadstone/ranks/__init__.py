"""Several processes that load one model: who they are, and how they keep in step."""
