"""Measurements for the docs. Run each with nothing else on the machine."""
