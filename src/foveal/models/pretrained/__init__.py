"""Pretrained ViTs from transformers and timm, and the methods that adapt them."""
