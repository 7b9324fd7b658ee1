"""Checkpoint loading, and one short file for each family of models."""
