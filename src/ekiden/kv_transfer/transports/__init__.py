"""Connectors that copy KV cache blocks from one engine's memory to another's."""
