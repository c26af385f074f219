"""Choosing an encoding's values by what a model's layers see as it runs."""
