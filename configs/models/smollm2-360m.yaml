# yaml-language-server: $schema=../profile.schema.json
# The smallest SmolLM2 that still makes sense at 4 bits.
model: HuggingFaceTB/SmolLM2-360M-Instruct
cards: [cpu]
evidence: served
args:
  quantization: sym_int4
  max-model-len: 4096
targets:
  cpu:
    args:
      # Left alone, the engine takes an eighth of the machine's memory for this cache.
      kv-cache-memory-bytes: 1G
