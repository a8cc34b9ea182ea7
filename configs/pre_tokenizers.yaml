# How a byte-level BPE splits text into words, by the value of `tokenizer.ggml.pre` in a GGUF file.
#
# Each of `splits` cuts up the pieces that the one before it left, and keeps the text between its
# matches. They are Oniguruma patterns that match what llama.cpp's do (src/llama-vocab.cpp and
# src/unicode.cpp), which is not always what the model's own tokenizer.json matches. Line breaks in
# a pattern are dropped, and <NAME> stands for one of `parts`.
#
# `ignore_merges`: a word that is in the vocabulary is one token, whatever the merges would make.
# `add_bos`: a text starts with the BOS token, unless the file says otherwise.

parts:
  contraction: (?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])
  lead: '[^\r\n\p{L}\p{N}]?'
  signs: ' ?[^\s\p{L}\p{N}]+'
  spaces: \s*[\r\n]+|\s+(?!\S)|\s+
  gpt2: |
    's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+
  # llama.cpp knows the case of ASCII letters only, and takes any other letter for both cases.
  upper: '[[\p{L}\p{M}]&&[^a-z]]'
  lower: '[[\p{L}\p{M}]&&[^A-Z]]'
  han_and_kana: '[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+'
  # llama.cpp never finds a space in a range of characters.
  asian: '[[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]&&\S]+'
  bloom: ' ?[^()\s|.,!?\x{2026}\x{3002}\x{FF0C}\x{3001}\x{964}\x{6D4}\x{60C}]+'
  deepseek_words: '[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+'
  cased: |
    A-Za-z\x{B5}\x{C0}-\x{D6}\x{D8}-\x{F6}\x{F8}-\x{1BA}\x{1BC}-\x{1BF}\x{1C4}-\x{293}
    \x{295}-\x{2AF}\x{370}-\x{373}\x{376}\x{377}\x{37B}-\x{37D}\x{37F}\x{386}\x{388}-\x{38A}
    \x{38C}\x{38E}-\x{3A1}\x{3A3}-\x{3F5}\x{3F7}-\x{481}\x{48A}-\x{52F}\x{531}-\x{556}
    \x{10A0}-\x{10C5}\x{13A0}-\x{13F5}\x{13F8}-\x{13FD}\x{1C90}-\x{1CBA}\x{1CBD}-\x{1CBF}
    \x{1D00}-\x{1D2B}\x{1D6B}-\x{1D77}\x{1D79}-\x{1D9A}\x{1E00}-\x{1F15}\x{1F18}-\x{1F1D}
    \x{1F20}-\x{1F45}\x{1F48}-\x{1F4D}\x{1F50}-\x{1F57}\x{1F59}\x{1F5B}\x{1F5D}
    \x{1F5F}-\x{1F7D}\x{1F80}-\x{1FB4}\x{1FB6}-\x{1FBC}\x{1FBE}\x{1FC2}-\x{1FC4}
    \x{1FC6}-\x{1FCC}\x{1FD0}-\x{1FD3}\x{1FD6}-\x{1FDB}\x{1FE0}-\x{1FEC}\x{1FF2}-\x{1FF4}
    \x{1FF6}-\x{1FFC}\x{2102}\x{2107}\x{210A}-\x{2113}\x{2115}\x{2119}-\x{211D}\x{2124}
    \x{2126}\x{2128}\x{212A}-\x{212D}\x{212F}-\x{2134}\x{2139}\x{213C}-\x{213F}
    \x{2145}-\x{2149}\x{214E}\x{2183}\x{2184}\x{2C00}-\x{2C7B}\x{2C7E}-\x{2CE4}
    \x{2CEB}-\x{2CEE}\x{2CF2}\x{2CF3}\x{A640}-\x{A66D}\x{A680}-\x{A69B}\x{A722}-\x{A76F}
    \x{A771}-\x{A787}\x{A78B}-\x{A78E}\x{AB70}-\x{ABBF}\x{FB00}-\x{FB06}\x{FB13}-\x{FB17}
    \x{FF21}-\x{FF3A}\x{FF41}-\x{FF5A}\x{10400}-\x{1044F}\x{104B0}-\x{104D3}
    \x{104D8}-\x{104FB}\x{10C80}-\x{10CB2}\x{10CC0}-\x{10CF2}\x{118A0}-\x{118DF}
    \x{1E900}-\x{1E943}

pre_tokenizers:
  - names: [default]
    splits: ['[\p{P}$+<=>^~|]+', <gpt2>, '\p{N}+', '[0-9]{3}']

  - names: [falcon]
    splits: ['[\p{P}$+<=>^~|`]+', <gpt2>, '[0-9]{3}']

  - names: [
      gpt-2, phi-2, mpt, olmo, jais, trillion, granite-docling, gigachat, a.x-4.0, mellum, exaone4,
    ]
    splits: [<gpt2>]

  - names: [smollm, starcoder, refact, command-r, codeshell, exaone, minerva-7b, mellum2]
    splits: ['\p{N}', <gpt2>]

  - names: [dbrx, smaug-bpe, chatglm-bpe]
    splits: &llama3
      - <contraction>|<lead>\p{L}+|\p{N}{1,3}|<signs>[\r\n]*|<spaces>

  - names: [llama3, llama-v3, llama-bpe, falcon3, falcon-h1, midm-2.0, lfm2, jina-v5-nano]
    splits: *llama3
    ignore_merges: true
    add_bos: true

  - names: [glm4, glm5]
    splits: *llama3
    ignore_merges: true

  - names: [minicpm5]
    splits:
      - \p{N}{1,3}
      - <contraction>|<lead>\p{L}+|\p{N}+|<signs>[\r\n]*|<spaces>
    ignore_merges: true

  - names: [
      qwen2, deepseek-r1-qwen, kormo, f2llmv2, domyn-edge, megrez, stablelm2, hunyuan, solar-open,
      grok-2, bailingmoe, bailingmoe2, llada-moe,
    ]
    splits:
      - <contraction>|<lead>\p{L}+|\p{N}|<signs>[\r\n]*|<spaces>

  - names: [qwen35]
    splits:
      - <contraction>|<lead>[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|<spaces>

  - names: [ufakzeka]
    splits:
      - <lead>\p{L}+|\p{N}|<signs>[\r\n]*|<spaces>

  - names: [seed-coder]
    splits:
      - <contraction>|<lead>\p{L}+|\p{N}|<signs>|<spaces>

  - names: [k2-horizon]
    splits:
      - <contraction>|<lead>[\p{L}\p{M}\x{200C}\x{200D}]+|\p{N}{1,3}|<signs>[\r\n]*|<spaces>

  - names: [tekken, pixtral]
    splits:
      - <lead><upper>*<lower>+|<lead><upper>+<lower>*|\p{N}|<signs>[\r\n/]*|<spaces>
    ignore_merges: true
    add_bos: true

  - names: [tekken-num3]
    splits:
      - |
        <lead><upper>*<lower>+|<lead><upper>+<lower>*
        |\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}|<signs>[\r\n/]*|<spaces>
    ignore_merges: true
    add_bos: true

  - names: [gpt-4o, llama4, kanana2, talkie, minimax-m2]
    splits: &gpt4o
      - |
        <lead><upper>*<lower>+<contraction>?|<lead><upper>+<lower>*<contraction>?
        |\p{N}{1,3}|<signs>[\r\n/]*|<spaces>

  - names: [granite-embed-multi-97m, inkling2]
    splits: *gpt4o
    ignore_merges: true

  - names: [deepseek-llm]
    splits:
      - '[\r\n]'
      - \s?[<cased>]+
      - \s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3001}\x{3002}]+
      - \s+\z
      - <asian>
      - \p{N}+

  - names: [deepseek-coder]
    splits: ['[\r\n]', '\s?\p{L}+', '\s?\p{P}+', <asian>, '\p{N}']

  - names: [deepseek-v3, hunyuan-dense, joyai-llm, hy_v4]
    splits:
      - \p{N}{1,3}
      - <han_and_kana>
      - <deepseek_words>| ?[\p{P}\p{S}]+[\r\n]*|<spaces>

  - names: [spark2_5]
    splits:
      - \p{N}{1,3}
      - <han_and_kana>
      - <deepseek_words>| ?[\p{P}\p{S}]+|[\r\n]|\s+(?!\S)|\s+
      - \p{N}

  - names: [bloom, poro-chat, gpt3-finnish]
    splits: [<bloom>]

  - names: [viking]
    splits: [<bloom>, '\p{N}']
