# yaml-language-server: $schema=../profile.schema.json
# Qwen3.8-27B at 4 bits, with images, for one Radeon card of 24 GB or more.
model: RedHatAI/Qwen3.8-27B-INT4
target: rocm
cards: [rx-7900-xtx]
evidence: predicted
args:
  max-model-len: 32768
  max-num-seqs: 16
  mm-processor-kwargs: {max_pixels: 2097152}  # Images are scaled down to 2 megapixels.
  cpu-offload-gb: 4
  cpu-offload-params: embed_tokens  # The embedding table stays in the host's RAM.
  enable-auto-tool-choice: true
  tool-call-parser: qwen3_coder
  reasoning-parser: qwen3
