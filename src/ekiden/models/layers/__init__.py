"""Modules that families share. Each is built from a `Scope`, and called with (back end, x)."""
