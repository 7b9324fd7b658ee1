"""Moving KV cache between engines and stores: who may read it, and when it is trusted."""
