"""Byte movers between one engine's cache memory and another's."""
