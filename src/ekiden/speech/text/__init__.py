"""Text normalisation: from a model's answer to clauses that a voice can read."""
