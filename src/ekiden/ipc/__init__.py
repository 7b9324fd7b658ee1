"""Authenticated, bounded connections between our own processes."""
