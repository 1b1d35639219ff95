"""Exported models: training one, saving it, and predicting, retrieving and evaluating with it."""
