"""Ekiden: an LLM serving engine built around the hand-off from prefill to decode."""
