# Options and variables that other versions and forks of vLLM take, and the pinned one does not.
#
# why:      what `anycard import`, and a profile's error, say of it
# takes:    value, switch or list; how many words follow an option
# becomes:  the option, or option.key, that now takes its value
# values:   the options that stand for each of its values, if that depends on the value
# fix:      what to do, if that is not just to rename or remove it

options:
  - names: [swap-space, preemption-mode]
    takes: value
    why: requests are no longer swapped to the CPU's memory
  - names: [max-seq-len-to-capture, max-context-len-to-capture]
    takes: value
    why: CUDA graphs are now captured at any length. It never set the context; max-model-len does
  - names: [num-scheduler-steps, scheduler-delay-factor, num-lookahead-slots]
    takes: value
    why: it tuned the V0 engine's scheduler, which is gone
  - names: [multi-step-stream-outputs, no-multi-step-stream-outputs, disable-async-output-proc,
            use-v2-block-manager, engine-use-ray, disable-frontend-multiprocessing]
    takes: switch
    why: it belonged to the V0 engine, which is gone
  - names: [max-num-partial-prefills, max-long-partial-prefills]
    takes: value
    why: the scheduler no longer limits partial prefills by number
  - names: [tokenizer-pool-size, tokenizer-pool-type, tokenizer-pool-extra-config]
    takes: value
    why: the tokenizer pool is gone
  - names: [device]
    takes: value
    why: the image decides the device
    fix: Set `target` at the top of the profile.
  - names: [worker-use-ray]
    takes: switch
    why: the executor is now named
    values: {"true": {distributed-executor-backend: ray}}
    fix: "Use `distributed-executor-backend: ray`."
  - names: [task]
    takes: value
    why: it was split into runner and convert
    fix: Use 'runner' and 'convert'.
    values:
      generate: {runner: generate}
      transcription: {runner: generate}
      embed: {runner: pooling, convert: embed}
      embedding: {runner: pooling, convert: embed}
      classify: {runner: pooling, convert: classify}
      score: {runner: pooling}
      reward: {runner: pooling}
  - names: [enable-reasoning]
    takes: switch
    why: reasoning-parser alone turns reasoning on
  - names: [guided-decoding-backend]
    takes: value
    why: guided decoding is now called structured outputs
    fix: Use 'structured-outputs-config.backend', which takes xgrammar, guidance or outlines.
    values:
      auto: {structured-outputs-config.backend: auto}
      guidance: {structured-outputs-config.backend: guidance}
      outlines: {structured-outputs-config.backend: outlines}
      xgrammar: {structured-outputs-config.backend: xgrammar}
      "xgrammar:no-fallback": {structured-outputs-config.backend: xgrammar}
  - names: [guided-decoding-disable-any-whitespace]
    takes: switch
    why: guided decoding is now called structured outputs
    becomes: structured-outputs-config.disable_any_whitespace
  - names: [guided-decoding-disable-additional-properties]
    takes: switch
    why: guided decoding is now called structured outputs
    becomes: structured-outputs-config.disable_additional_properties
  - names: [guided-decoding-disable-fallback]
    takes: switch
    why: a named backend no longer falls back to another
  - names: [rope-scaling, rope-theta]
    takes: value
    why: an override now replaces all of the model's RoPE settings, and a part of them alone
      would give wrong output
    fix: Set 'hf-overrides.rope_parameters', with rope_type and the rope_theta of the model's
      config.json.
  - names: [speculative-model]
    takes: value
    why: speculation has one JSON option now
    becomes: speculative-config.model
    values: {"[ngram]": {speculative-config.method: ngram}}
  - names: [num-speculative-tokens]
    takes: value
    why: speculation has one JSON option now
    becomes: speculative-config.num_speculative_tokens
  - names: [speculative-draft-tensor-parallel-size, spec-draft-tp]
    takes: value
    why: speculation has one JSON option now
    becomes: speculative-config.draft_tensor_parallel_size
  - names: [speculative-max-model-len]
    takes: value
    why: speculation has one JSON option now
    becomes: speculative-config.max_model_len
  - names: [speculative-model-quantization]
    takes: value
    why: speculation has one JSON option now
    becomes: speculative-config.quantization
  - names: [ngram-prompt-lookup-max]
    takes: value
    why: speculation has one JSON option now
    becomes: speculative-config.prompt_lookup_max
  - names: [ngram-prompt-lookup-min]
    takes: value
    why: speculation has one JSON option now
    becomes: speculative-config.prompt_lookup_min
  - names: [override-pooler-config]
    takes: value
    why: it was renamed
    becomes: pooler-config
  - names: [cuda-graph-sizes]
    takes: list
    why: one number was the largest graph, and several were the sizes
    fix: Use 'max-cudagraph-capture-size' or 'cudagraph-capture-sizes'.
  - names: [disable-mm-preprocessor-cache]
    takes: switch
    why: that cache now has a size
    values: {"true": {mm-processor-cache-gb: "0"}}
    fix: "Use `mm-processor-cache-gb: 0`."
  - names: [enable-multimodal-encoder-data-parallel]
    takes: switch
    why: it became a mode
    values: {"true": {mm-encoder-tp-mode: data}}
    fix: "Use `mm-encoder-tp-mode: data`."
  - names: [calculate-kv-scales]
    takes: switch
    why: the KV cache's scales now come from the checkpoint, or are 1
  - names: [quantization-param-path]
    takes: value
    why: the KV cache's scales now come from the checkpoint
  - names: [disable-cascade-attn, no-disable-cascade-attn]
    takes: switch
    why: cascade attention is no longer an option
  - names: [mamba-cache-mode]
    takes: value
    why: it is no longer an option
  - names: [lora-extra-vocab-size, long-lora-scaling-factors]
    takes: value
    why: adapters can no longer extend the vocabulary or the context
  - names: [enable-lora-bias, enable-prompt-adapter]
    takes: switch
    why: that kind of adapter is no longer supported
  - names: [logits-processor-pattern]
    takes: value
    why: requests can no longer name logits processors
    fix: Load them at the start with 'logits-processors'.
  - names: [n-cpu-moe]
    takes: value
    why: llama.cpp moves whole layers' experts, and here each layer has some in the host's RAM
    fix: Remove it, and a model that does not fit is split for you. To choose, set 'host-experts'.
  - names: [cpu-moe]
    takes: switch
    why: the experts in the host's RAM are now counted
    fix: Remove it, and a model that does not fit is split for you. To choose, set 'host-experts'.
  - names: [load-in-low-bit]
    takes: value
    why: it belongs to the IPEX-LLM fork
    values:
      sym_int4: {quantization: sym_int4}
      woq_int4: {quantization: sym_int4}
      fp8: {quantization: fp8}
      fp8_e4m3: {quantization: fp8}
    fix: Use 'quantization'.
  - names: [tp, tp-size]
    takes: value
    why: that is SGLang's spelling
    becomes: tensor-parallel-size
  - names: [pp, pp-size]
    takes: value
    why: that is SGLang's spelling
    becomes: pipeline-parallel-size
  - names: [dp, dp-size]
    takes: value
    why: that is SGLang's spelling
    becomes: data-parallel-size

variables:
  - names: [VLLM_USE_V1]
    why: V1 is the only engine now
  - names: [VLLM_USE_V2_MODEL_RUNNER]
    why: there is only one model runner now
  - names: [VLLM_ATTENTION_BACKEND]
    why: it became an option
    becomes: attention-backend
  - names: [VLLM_ALL2ALL_BACKEND]
    why: it became an option
    becomes: all2all-backend
  - names: [VLLM_FLASH_ATTN_VERSION]
    why: it became an option
    becomes: attention-config.flash_attn_version
  - names: [VLLM_USE_TRITON_FLASH_ATTN, VLLM_V1_USE_PREFILL_DECODE_ATTENTION,
            VLLM_ROCM_CUSTOM_PAGED_ATTN, VLLM_USE_TRTLLM_ATTENTION]
    why: the option attention-backend now picks the attention kernel
  - names: [VLLM_USE_FLASHINFER_MOE_FP4, VLLM_USE_FLASHINFER_MOE_FP8, VLLM_USE_FLASHINFER_MOE_FP16,
            VLLM_USE_FLASHINFER_MOE_MXFP4_MXFP8, VLLM_USE_FLASHINFER_MOE_MXFP4_BF16,
            VLLM_FLASHINFER_MOE_BACKEND, VLLM_MXFP4_USE_MARLIN]
    why: the option moe-backend now picks the experts' kernel
  - names: [VLLM_NVFP4_GEMM_BACKEND, VLLM_TEST_FORCE_FP8_MARLIN]
    why: the option linear-backend now picks that kernel
  - names: [VLLM_MARLIN_INPUT_DTYPE]
    why: Marlin takes no 8-bit activations now, and vLLM stops when it is set
  - names: [VLLM_TORCH_PROFILER_DIR]
    why: the option profiler-config now sets up the profiler
  - names: [VLLM_RPC_TIMEOUT, VLLM_ENGINE_ITERATION_TIMEOUT_S]
    why: it timed the V0 engine, which is gone
  - names: [VLLM_QUANTIZE_Q40_LIB]
    why: it belongs to the llm-scaler fork; sym_int4 needs no setting here
