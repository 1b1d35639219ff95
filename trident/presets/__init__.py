"""Combining presets, a YAML config file and flags into a `SweepConfig`."""
