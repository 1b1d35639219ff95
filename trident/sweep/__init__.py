"""Selecting among families, backbones and settings, with Ray Tune and Optuna."""
