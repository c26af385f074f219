"""Compares Loadstone with ``from_pretrained`` on a tiny model of every language-model type."""
