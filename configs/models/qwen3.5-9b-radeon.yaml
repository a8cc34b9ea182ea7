# yaml-language-server: $schema=../profile.schema.json
# Qwen3.5-9B at 4 bits, with images, for one Radeon card of 12 GB or more.
model: Intel/Qwen3.5-9B-int4-AutoRound
target: rocm
cards: [rx-7700-xt]
evidence: predicted
args:
  max-model-len: 32768
  max-num-seqs: 16
  mm-processor-kwargs: {max_pixels: 2097152}  # Images are scaled down to 2 megapixels.
  cpu-offload-gb: 2
  cpu-offload-params: embed_tokens  # The embedding table stays in the host's RAM.
  enable-auto-tool-choice: true
  tool-call-parser: qwen3_coder
  reasoning-parser: qwen3
