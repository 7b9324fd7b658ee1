"""The paged KV cache: its layout, block pool, block tables and prefix cache."""
