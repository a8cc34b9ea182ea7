"""Enough of Ollama's API for its clients, translated to OpenAI's."""
