"""Generating, storing and varying the train, validation and test splits."""
