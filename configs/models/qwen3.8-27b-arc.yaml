# yaml-language-server: $schema=../profile.schema.json
# Qwen3.8-27B at 4 bits, with images, for one Arc card of 24 GB or more.
model: RedHatAI/Qwen3.8-27B-INT4
target: xpu
cards: [arc-pro-b60]
evidence: predicted
args:
  max-model-len: 32768
  max-num-seqs: 16
  mm-processor-kwargs: {max_pixels: 2097152}  # Images are scaled down to 2 megapixels.
  enable-auto-tool-choice: true
  tool-call-parser: qwen3_coder
  reasoning-parser: qwen3
