"""GGUF files, presented as checkpoints with Hugging Face's names, config and tokenizer."""
