"""GGUF files: finding them, reading their headers, and presenting them as transformers' models."""
