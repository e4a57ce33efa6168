"""Tokenizers, trunks and heads, the registry of models, and the import of published checkpoints."""
