"""Between text and tokens: the tokenizer, the chat template, and how answers are marked up."""
