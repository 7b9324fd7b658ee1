"""Runs grammars with llguidance. Nothing imports it until a request brings a grammar."""
