"""A sweep's results as terminal output, JSON, tables, figures and an HTML report."""
