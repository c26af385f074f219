"""Errors, options and other small things that every layer needs."""
