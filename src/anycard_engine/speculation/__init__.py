"""Speculative decoding for the CPU's model runner, which has no Triton."""
