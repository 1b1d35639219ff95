"""The seen-unseen curve, its metrics, and significance tests between models."""
