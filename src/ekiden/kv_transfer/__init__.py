"""KV transfer: connectors copy KV cache blocks between engines, and stores keep them."""
