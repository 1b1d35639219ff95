"""Reading, validating, splitting and downloading datasets."""
