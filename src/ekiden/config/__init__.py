"""The settings of a deployment, and vLLM's spellings of them."""
