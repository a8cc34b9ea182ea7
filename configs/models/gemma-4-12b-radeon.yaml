# yaml-language-server: $schema=../profile.schema.json
# Gemma 4 12B at 4 bits, with images, for one Radeon card of 16 GB or more.
model: google/gemma-4-12B-it-qat-w4a16-ct
target: rocm
cards: [rx-9070-xt]
evidence: predicted
args:
  max-model-len: 32768
  max-num-seqs: 16
  enable-auto-tool-choice: true
  tool-call-parser: gemma4
  reasoning-parser: gemma4
