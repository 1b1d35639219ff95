"""Keeping a dataset and its model current: the label audit, and updates."""
