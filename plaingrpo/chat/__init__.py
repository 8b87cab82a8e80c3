"""Turns text into a model's ids and back: the tokenizer, the chat template, messages and images."""
