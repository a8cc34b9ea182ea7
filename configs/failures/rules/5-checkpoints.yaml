- code: engine-bug
  mended: fully
  fix: ['Use a newer engine. The checkpoint is not at fault.']
  rules:
    - id: late-qkv-bias
      match: &incomplete ['requires a complete checkpoint load']
      read: &counts ['loaded (?P<loaded>\d+) of (?P<expected>\d+) elements']
      log: 'QKVParallelLinear'
      message:
        - "This engine miscounts: the K bias ({bias_size} elements) arrives before its loader is wrapped, so the load count falls short. The download is intact."
        - &miscount "This engine's load-time quantization counted fewer elements than a layer has. It misses a bias that arrives before its loader is wrapped, even when the download is intact."
      fix: &late_bias ['Downloading again does not help. Use an engine that counts the bias, or a checkpoint that is already quantized.']
      anycard: &counted Its sym_int4 counts the bias (served on a CPU, rehearsed for GPUs).
      source: patches/load-time-quant-late-bias.patch
      examples: ["WARNING 01-02 03:04:05 [layerwise.py:1] buffers to load ['QKVParallelLinear']\nRuntimeError: sym_int4 requires a complete checkpoint load (loaded 1000 of 1128 elements)"]
    - id: late-bias
      match: *incomplete
      read: *counts
      message:
        - "This engine miscounts: a bias ({bias_size} elements; in attention, K's) arrives before its loader is wrapped, so the load count falls short. The download is intact."
        - *miscount
      fix: *late_bias
      anycard: *counted
      source: patches/load-time-quant-late-bias.patch
      examples: ['RuntimeError: sym_int4 requires a complete checkpoint load before runtime quantization']
    - id: moe-loader-return-success
      match: ['unexpected keyword argument .?return_success']
      message: ["This vLLM's quantized MoE loader lacks the `return_success` argument that the model passes to it."]
      fix: ["Upgrade vLLM; the checkpoint is not at fault. Adding the argument by hand is not enough for DeepSeek, whose fused q_a/kv_a loader then slices the wrong axis."]
      anycard: Its vLLM has both fixes, and it honours per-expert bit widths (served on a CPU, rehearsed for GPUs).
      source: vllm/model_executor/layers/quantization/moe_wna16.py
      examples: ["TypeError: moe_wna16_weight_loader() got an unexpected keyword argument 'return_success'"]
    - id: fused-mla-wrong-axis
      match: ['expanded size of the tensor \(2112\) must match the existing size \((?:576|1536)\)']
      message: ["This vLLM's loader for the fused q_a/kv_a projection slices the wrong axis of a quantized weight."]
      anycard: Its vLLM has the fix.
      source: vllm/model_executor/models/deepseek_v2.py
      examples: ['RuntimeError: The expanded size of the tensor (2112) must match the existing size (576) at non-singleton dimension 1.']
    - id: engine-disagrees-with-itself
      match:
        - '^TypeError: .{0,200}(?:unexpected keyword argument|missing \d+ required|positional arguments? but)'
        - '^(?:NameError|UnboundLocalError): '
        - '^AttributeError: .\w*(?:Method|Kernel|Linear|MoE|Runner|Worker|Impl|Metadata|Backend|Parameter|Platform|Experts|Communicator|Coordinator|Attention|Layer|Manager|Proposer|Scheduler). object has no attribute'
      unless: 'EngineArgs|LLM\.__init__'
      weight: symptom
      message: ["One part of the engine calls another in a way that it does not take. That is a bug in this version, or in a plugin or package made for another."]
      fix: ['Try the latest release in a fresh environment. If it stays, `anycard explain --report` writes a bug report.']
      mended: not
      anycard: Whether its vLLM has this fault is not known.
      source: Python's own checks of calls and names
      examples: ["TypeError: XPUFp8MoEMethod.apply() got an unexpected keyword argument 'expert_map'"]

- code: fused-layer-mismatch
  mended: partly
  anycard: For GPTQ, AWQ, AutoRound and compressed-tensors integer weights it runs each part of a fused layer in its own layout (served on a CPU, rehearsed for GPUs).
  fix: ['Use a checkpoint that quantizes q, k and v alike, and gate and up alike, or quantize it again that way.']
  rules:
    - id: fused-parts-differ
      match:
        - 'some but not all shards'
        - 'Found (?:a )?different quantization'
        - 'All shards of fused layers'
        - 'requires all (?:shards of a fused layer|to use the same scheme)'
        - 'Found unmatched shards'
        - 'Fused (?:module|MoE layer) .{0,160}requires consistent quant'
        - 'All MoE projections need to have (?:the )?same quantization'
        - 'All shards must use the same quantization'
      read: ['shards (?:of|for) (?P<layer>\w[\w.]*\.\w+)']
      message:
        - vLLM runs the parts of {layer} as one layer, and the checkpoint quantizes them differently.
        - vLLM runs several matrices as one fused layer, and the checkpoint quantizes them differently.
      source: vllm/model_executor/layers/quantization/utils/gptq_utils.py
      examples:
        - 'ValueError: Detected some but not all shards of model.layers.0.self_attn.qkv_proj are quantized.'
        - "ValueError: Found a different quantization schemes for ['gate_proj', 'up_proj'] in model.layers.1.mlp.gate_up_proj."
        - 'ValueError: Mixed bits within fused layer qkv_proj: [4, 8]. All shards must use the same quantization.'

- code: mixed-bit-layers
  mended: fully
  anycard: For GPTQ, AWQ, AutoRound and compressed-tensors it takes each layer's and each expert's bits from its tensors, and refines a group that a rank splits (served on a CPU, rehearsed for GPUs).
  fix:
    - Use an engine that honours per-layer bits, or a checkpoint with one bit width throughout.
    - "A second fault waits behind this one: {split_experts}."
  read:
    - 'size of tensor a \((?P<buffer>\d+)\) must match the size of tensor b \((?P<stored>\d+)\)'
    - 'expanded size of the tensor \((?P<buffer>\d+)\) must match the existing size \((?P<stored>\d+)\)'
  rules:
    - id: experts-differ-in-bits
      match: &sizes_differ
        - 'must match the (?:size of tensor|existing size)'
        - 'start \(\d+\) \+ length \(\d+\) exceeds dimension size'
        - '(?:Attempted|Tried) to load weights? (?:of size|\(torch)'
        - 'shape .\[[-\d, ]+\]. is invalid for input of size'
        - '(?:shape|size) mismatch'
      within: 'moe_wna16_weight_loader|in _load_w(?:13|2)\b'
      message:
        - "The experts differ in bits: {bit_widths}, because the loader drops the config's per-layer (`dynamic`) overrides."
        - "An expert's tensor does not fit the buffer made for it, as when experts differ in bits or group size and the loader drops the config's per-layer overrides."
      source: https://github.com/ROCm/vllm/issues/696
      examples: ["File \"layer.py\", line 9, in _load_w2\n  expert_data.copy_(loaded_weight)\nRuntimeError: The size of tensor a (96) must match the size of tensor b (192) at non-singleton dimension 1"]
    - id: layers-differ-in-bits
      match: *sizes_differ
      within: 'weight_loader|load_weights|loaded_weight|to load weight'
      message: &misfit
        - "The layers differ in bits: {bit_widths}."
        - A tensor does not fit the buffer made for it, as when layers differ in bits, or one is not quantized as the config says.
      source: vllm/model_executor/model_loader/weight_utils.py
      examples: ['AssertionError: Attempted to load weight (torch.Size([1024, 4096])) into parameter (torch.Size([512, 4096]))']
    - id: shapes-asserted
      match: ['^AssertionError']
      within: 'assert \S*(?:param|data)\S*\.(?:shape|size\(\)) == loaded_weight'
      message: *misfit
      source: https://github.com/intel/auto-round/issues/2174
      examples: ["File \"parameter.py\", line 9, in load_merged_column_weight\n  assert param_data.shape == loaded_weight.shape\nAssertionError"]
    - id: sizes-in-the-ratio-of-bits
      match: ['size of tensor a \(\d+\) must match the size of tensor b']
      unless: 'in forward\b|execute_model'
      needs: bit_widths
      weight: symptom
      message: ['If this came from a weight loader, the layers or experts differ in bits, and {bit_widths}.']
      source: https://github.com/ROCm/vllm/issues/696
      examples: ['RuntimeError: The size of tensor a (1024) must match the size of tensor b (2048) at non-singleton dimension 1']

- code: ignore-target-naming
  mended: partly
  anycard: For GPTQ, AWQ, AutoRound and compressed-tensors integer weights it sees from the tensors which layers are quantized, whatever the config's lists say (served on a CPU, rehearsed for GPUs).
  fix:
    - Make the config's `targets` and `ignore` (or `modules_to_not_convert`) match vLLM's module names, or use a newer revision of the checkpoint or of vLLM.
  rules:
    - id: no-linear-target
      match: ['KeyError: .?Linear\b']
      message: ["The checkpoint's compressed-tensors config has no `Linear` target, and this vLLM looks up the experts' scheme under that name alone."]
      fix: ['Upgrade vLLM, or give the experts'' config group `"targets": ["Linear"]` in config.json and list the unquantized layers under `ignore`.']
      mended: fully
      source: vllm/model_executor/layers/quantization/compressed_tensors/, before it matched experts by name
      examples: ["KeyError: 'Linear'"]
    - id: names-miss-the-modules
      match:
        - 'no module or parameter named .?(?P<name>[\w.]*\w)?'
        - 'KeyError: .(?P<name>[\w.]*[._](?:q?weight\w*|qzeros|scales|g_idx|\w+_scale\w*))\b'
        - 'Unable to find matching target for (?P<name>[\w.]*\w)?'
        - 'KeyError: .(?P<name>[\w.]{0,60}(?:layers|blocks|\bh)\.\d+\.[\w.]*\w)'
        - 'was never loaded.{0,80}(?:stores|store) this layer'
      message:
        - The checkpoint and the engine disagree about {name}, as when the config's targets or ignore list miss vLLM's name for a module.
        - The config's targets or ignore list miss vLLM's name for a module.
      source: vllm/model_executor/models/utils.py and https://github.com/vllm-project/llm-compressor/issues/959
      examples:
        - "KeyError: 'layers.3.mlp.gate.qweight'"
        - "ValueError: There is no module or parameter named 'visual.merger.weight' in Model"
        - 'KeyError: ''layers.0.mlp.experts.w13_bias'''
    - id: quantized-weights-unfilled
      match: ['weights were not initialized from checkpoint']
      within: '(?:qweight|weight_packed|weight_scale|input_scale|qzeros)'
      message: ['The engine expects quantized tensors for layers that the checkpoint stores otherwise, as when the ignore list misses them.']
      source: vllm/model_executor/model_loader/default_loader.py
      examples: ["ValueError: Following weights were not initialized from checkpoint: {'visual.blocks.0.attn.qkv.weight_scale'}"]

- code: unknown-quantization
  mended: not
  anycard: It reads GPTQ, AWQ, AutoRound, compressed-tensors and GGUF, adds sym_int4, and otherwise knows what its vLLM knows.
  rules:
    - id: gguf-not-read
      match:
        - 'config file at .{1,400}\.gguf. is not a valid JSON'
        - '(?:Unknown|Invalid|Unsupported) quantization (?:method|type)(?:[:,]| got)* .?gguf\b'
        - 'argument (?:--quantization|-q|--load-format)\S*: invalid choice: .gguf\b'
        - 'Load format .gguf. is not supported'
        - 'gguf quantization is currently not supported'
        - 'gguf does not appear to have a file named config\.json'
      message: ['This engine does not read GGUF models, or not by that name.']
      fix: ["Use an engine that reads GGUF, or the model's safetensors release. Recent vLLM needs vllm-gguf-plugin, on CUDA or ROCm."]
      mended: fully
      anycard: It serves a GGUF file, a hub tag or an Ollama model of the common architectures (served on a CPU, rehearsed for GPUs).
      source: vllm/model_executor/model_loader/__init__.py, and transformers' configuration_utils.py
      examples:
        - "OSError: It looks like the config file at '/models/name.Q4_K_M.gguf' is not a valid JSON file."
        - 'ValueError: Unknown quantization method: gguf. Must be one of [''awq'']'
        - 'ValueError: Load format `gguf` is not supported'
        - 'OSError: org/name-GGUF does not appear to have a file named config.json.'
    - id: unknown-gguf-type
      match: ['Unknown gguf quant', 'is not a valid GGMLQuantizationType']
      message: ["This engine does not know one of the GGUF file's tensor types."]
      fix: ['Use another quant of the model, such as Q4_K_M or Q8_0.']
      mended: partly
      anycard: It reads the K-quants, the IQ types, MXFP4 and the older 4, 5 and 8-bit types, but no ternary type.
      source: the gguf package
      examples: ['ValueError: np.uint32(39) is not a valid GGMLQuantizationType']
    - id: unknown-method
      match:
        - '(?:Unknown|Invalid|Unsupported) quantization (?:method|type)(?:[:,]| got)* .?(?P<method>[\w-]+)?'
        - 'argument (?:--quantization|-q)\S*: invalid choice: .(?P<method>[\w-]+)'
        - 'Found unknown quantization'
        - 'quantization method \S+ is deprecated and will be removed'
        - 'Unknown ModelOpt quant algo'
        - 'Unsupported ModelOpt \w+ quant_algo'
        - 'ModelOpt currently only supports'
        - 'does not support BitsAndBytes quantization'
        - 'Unknown (?:quantization scheme|qtype)'
      message: ['This engine does not know the quantization method {method}.', This engine does not know the quantization method.]
      fix: ['Use an engine or version that has it, or a checkpoint in GPTQ, AWQ or compressed-tensors format.']
      source: vllm/config/model.py
      examples:
        - 'ValueError: Unknown quantization method: exl3. Must be one of [''awq'']'
        - 'vllm serve: error: argument --quantization/-q: invalid choice: ''sym_int4'''
        - 'AttributeError: Model NewForCausalLM does not support BitsAndBytes quantization yet.'
    - id: method-contradicts-checkpoint
      match:
        - 'specified in the model config \((?P<stored>[\w-]+)\) does not match the quantization method'
        - 'Cannot find the config file for \w'
        - 'no longer supports online quantization'
      message: ['--quantization names another method than the checkpoint''s own, {stored}.', '--quantization names a method that this checkpoint was not quantized with.']
      fix: ["Drop --quantization: vLLM reads the method from config.json, whatever the repository's name says."]
      source: vllm/config/model.py
      examples: ['ValueError: Quantization method specified in the model config (compressed-tensors) does not match the quantization method specified in the `quantization` argument (awq).']
    - id: unknown-layout
      match:
        - 'Unsupported (?:quantization config: bits|weight_bits|num_bits)'
        - 'only [\d/]+.bit weight quantization is supported'
        - 'only supports? (?:4.?bit|int4 and int8)'
        - 'Only symmetric quantization is supported'
        - 'Asymmetric quantization not supported'
        - 'quantization with bits=\d+, sym=\w+ is not supported'
      message: ["This engine does not take the checkpoint's bit width or symmetry."]
      fix: ['Use a symmetric 4-bit checkpoint, or an engine that takes this one.']
      mended: fully
      anycard: It rewrites 2 to 8 bits, symmetric or not, for the card's own kernel (served on a CPU, rehearsed for GPUs).
      source: vllm/model_executor/layers/quantization/auto_gptq.py
      examples:
        - 'ValueError: Unsupported quantization config: bits=3, sym=True'
        - 'AssertionError: Only symmetric quantization is supported for MoE'
    - id: unknown-packing
      match: ['\(desc_act=True\) is no longer supported', 'Unsupported (?:packing_format|group.?size)']
      message: ["This engine does not take the checkpoint's packing, group size or activation order."]
      fix: ['Use a checkpoint with groups of 128 and no activation order, or an engine that takes this one.']
      source: vllm/model_executor/layers/quantization/
      examples: ['ValueError: GPTQ group activation ordering (desc_act=True) is no longer supported.']

- code: bad-shard
  mended: not
  anycard: It checks every shard's length before the load, and names the one at fault.
  rules:
    - id: damaged-shard
      match:
        - 'Error while deserializing header'
        - 'SafetensorError'
        - 'MetadataIncompleteBuffer|HeaderTooLarge|HeaderTooSmall|InvalidHeaderDeserialization'
        - 'incomplete metadata, file not fully covered'
        - 'PytorchStreamReader failed'
        - 'invalid load key'
        - 'Consistency check failed: file should be'
        - 'GGUF magic invalid'
        - 'header too (?:large|small)'
        - 'unexpected EOF, expected \d+ more bytes'
        - 'failed finding central directory'
        - '(?:checksum|hash|sha256) (?:mismatch|verification failed)'
      message: ["A weights file is cut short or corrupt, or is a Git LFS pointer."]
      fix: ["Compare the files' sizes with the repository's, and download the odd one again (`hf download --force-download`, or `git lfs pull`)."]
      source: the safetensors library
      examples: ['safetensors_rust.SafetensorError: Error while deserializing header: HeaderTooLarge']
    - id: missing-shard
      match:
        - 'Weight files referenced in index but missing'
        - 'No such file or directory.{0,300}\.(?:safetensors|bin)\b'
        - 'Cannot find any (?:safetensors )?model weights'
        - 'weights were not initialized from checkpoint'
        - 'no file named (?:pytorch_model|model\.safetensors)'
        - 'Entry Not Found for url: \S+\.safetensors'
      message: [Some of the model's weights are missing from its folder.]
      fix: [Download every file that model.safetensors.index.json names.]
      source: vllm/model_executor/model_loader/default_loader.py
      examples: ['FileNotFoundError: No such file or directory: "/m/model-00002-of-00004.safetensors"']
    - id: tokenizer-files
      match:
        - '(?:Failed to load the|Can.t load(?: the)?|Couldn.t instantiate the backend) (?:tokenizer|image processor|feature extractor|processor)'
        - 'No tokenizer file found|Could not find tiktoken\.model'
        - 'sentencepiece_processor\.cc.{0,80}ParseFromArray'
        - 'config file at .{1,300} is not a valid JSON'
      unless: 'trust.remote.code'
      weight: symptom
      message: ["The model's tokenizer, processor or config files are missing or damaged."]
      fix: ["Download the repository's small files too, or name the original model in --tokenizer."]
      source: https://github.com/vllm-project/vllm/issues/31444, and transformers' loaders
      examples: ["OSError: Can't load tokenizer for '/m'."]
