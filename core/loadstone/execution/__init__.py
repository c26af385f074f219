"""Streaming lazy tensors into sinks: each byte is read once, and converted in blocks."""
