"""The host tool: builds, checks and starts the engine. It never imports torch or vLLM."""

from anycard import aliases

__version__ = "0.1.0"

aliases.install()
