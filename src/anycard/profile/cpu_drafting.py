"""What speculative decoding the CPU target serves. The engine and `check` share these limits."""

METHODS = ("ngram", "ngram_gpu", "mtp", "eagle", "eagle3")
# Only a gated delta net, as in Qwen3.5, can undo a rejected token. Its config has this key.
GATED_DELTA_NET_KEY = "linear_num_value_heads"
