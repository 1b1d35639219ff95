"""MLflow tracking, maintained as a copy of the sweep directory."""
