"""Generation stages, the chunk streams that feed them, and speech."""
