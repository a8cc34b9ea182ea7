"""The checks that `--deep` adds: tool calls, JSON schemas, a cached prefix and a long context.

A check is a function of a `chat.Chat`, listed in `suite`. It may return a note on what it tried.
"""
