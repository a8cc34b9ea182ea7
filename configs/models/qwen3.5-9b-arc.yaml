# yaml-language-server: $schema=../profile.schema.json
# Qwen3.5-9B at 4 bits, with images, for one Arc card of 12 GB or more.
model: Intel/Qwen3.5-9B-int4-AutoRound
target: xpu
cards: [arc-b580]
evidence: predicted
args:
  max-model-len: 32768
  max-num-seqs: 16
  mm-processor-kwargs: {max_pixels: 2097152}  # Images are scaled down to 2 megapixels.
  enable-auto-tool-choice: true
  tool-call-parser: qwen3_coder
  reasoning-parser: qwen3
