"""Frozen requests, events, commands and wire messages."""
