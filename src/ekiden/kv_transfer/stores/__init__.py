"""Stores, in which KV cache blocks outlive eviction and restarts."""
