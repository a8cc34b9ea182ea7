- code: gated-repo
  mended: not
  anycard: It asks the hub before it builds or downloads anything.
  rules:
    - id: hub-refuses
      match:
        - '40[13] Client Error'
        - 'Client error .40[13] '
        - '403 Forbidden'
        - 'GatedRepoError'
        - 'access (?:a )?gated repo'
        - 'Access to model \S+ is restricted'
        - 'Invalid (?:user token|credentials in Authorization)'
      unless: 'HTTP/1\.1" 40'
      read: ['Access to model (?P<model>\S+) is restricted']
      message:
        - "The hub refused {model}: it is gated or private, the token is missing or wrong, or the name is misspelt."
        - "The hub refused the model: it is gated or private, the token is missing or wrong, or the name is misspelt."
      fix: ["Check the name, accept the terms on the model's page, and set HF_TOKEN, inside the container too, to a token that may read gated models."]
      source: huggingface_hub's errors
      examples: ['huggingface_hub.errors.GatedRepoError: 401 Client Error.', 'OSError: You are trying to access a gated repo.']

- code: model-not-found
  mended: not
  anycard: It looks for the model before it builds or downloads anything.
  rules:
    - id: no-such-model
      match:
        - 'Repo id must (?:be in the form|use alphanumeric)'
        - 'Invalid repository ID or local directory'
        - 'is not a local folder and is not a valid model'
        - 'does not appear to have a file named'
        - 'Can.t load the configuration of'
        - 'Could not detect config format'
        - 'No supported config format found'
        - '(?:Repository|Revision)NotFoundError'
      weight: symptom
      message: [There is no model at that path or under that name.]
      fix: ["Name the folder that holds config.json, as it is mounted inside the container, or a hub name such as org/name."]
      source: vllm/transformers_utils/config.py
      examples: ["HFValidationError: Repo id must be in the form 'repo_name' or 'namespace/repo_name': '/models/a/b'."]
    - id: hub-unreachable
      match:
        - 'couldn.t connect to .https'
        - 'LocalEntryNotFoundError'
        - 'OfflineModeIsEnabled'
        - 'Max retries exceeded with url'
        - 'failure in name resolution'
        - 'CERTIFICATE_VERIFY_FAILED'
        - 'Network is unreachable'
        - 'error downloading or loading vocab file'
        - 'HfHubHTTPError: (?:429|5\d\d)'
        - 'CAS service error'
      weight: symptom
      unless: 'stats\.vllm\.ai|gloo|nccl|c10d'
      message: ['The hub cannot be reached, and the model is not in the cache.']
      fix: ['Check the network, the proxy, HF_ENDPOINT and HF_HUB_OFFLINE, or name a local folder.']
      source: huggingface_hub's errors
      examples: ['huggingface_hub.errors.LocalEntryNotFoundError: Cannot find the requested files in the disk cache']

- code: unsupported-architecture
  mended: not
  anycard: It runs the architectures that its vLLM has.
  rules:
    - id: unknown-architecture
      match:
        - 'architectures \[.(?P<name>\w+).{0,200}are not supported'
        - 'model type .(?P<name>[\w-]+). but Transformers does not recognize'
        - 'has no vLLM implementation'
        - 'Transformers implementation.{0,80}is not compatible with vLLM'
        - 'Model architecture \S+ (?:was supported in vLLM until|is not supported)'
        - 'Unrecognized (?:model in|configuration class)'
        - 'Cannot find model module'
        - 'No model architectures are specified'
        - 'Tokenizer class \S+ does not exist'
      message: ['This vLLM, or its transformers, does not know the architecture {name}.', "This vLLM does not know the model's architecture."]
      fix: ["Use the vLLM version that the model's card names, or a later one."]
      source: vllm/model_executor/models/registry.py
      examples:
        - 'ValueError: Model architectures [''NewForCausalLM''] are not supported for now.'
    - id: unknown-gguf-architecture
      match:
        - 'GGUF model with architecture (?P<name>\S+) is not supported'
        - 'Unknown gguf model_type|Failed to map GGUF parameters'
      message: ['This engine does not read the architecture {name} from GGUF.', "This engine does not read the model's architecture from GGUF."]
      fix: ["Use the model's safetensors release, or an engine that reads this architecture from GGUF."]
      mended: partly
      anycard: It reads Llama, Mistral, Qwen, Gemma, gpt-oss, Granite and SmolLM3 from GGUF. `anycard check FILE` says whether it reads this one.
      source: transformers' modeling_gguf_pytorch_utils.py
      examples: ['ValueError: Unknown gguf model_type: new']
    - id: needs-remote-code
      match: ['contains custom code which must be executed', 'requires you to execute the \w+ file']
      message: ['The model brings its own Python code, which vLLM runs only when told to.']
      fix: ['Read that code, then pass --trust-remote-code.']
      source: transformers' dynamic_module_utils.py
      examples: ['ValueError: The repository a/b contains custom code which must be executed to correctly load the model.']

- code: removed-flag
  mended: partly
  anycard: "`anycard import` drops or renames removed flags, and says why."
  rules:
    - id: unrecognized-arguments
      match:
        - 'unrecognized arguments?: (?P<flags>-[\w.-]+)?'
        - 'ambiguous option: (?P<flags>-[\w.-]+)'
        - '(?:EngineArgs|LLM)\.__init__\(\) got an unexpected keyword argument .(?P<flags>\w+)'
        - 'should provide the model as a positional argument'
        - 'unexpected argument .(?P<flags>--[\w-]+). found'
      read: ['unrecognized arguments?: (?P<rest>-.{0,200}?)(?:$| usage:)']
      message:
        - "This vLLM does not take `{rest}`: removed, renamed, misspelt or from another build."
        - "This vLLM does not take `{flags}`: removed, renamed, misspelt or from another build."
        - This vLLM does not take some of the arguments. An image's entry point may already hold `vllm serve`, or a value may have lost its quotes.
      fix:
        - Drop {flags}, and any other that is listed.
        - "`vllm serve --help=all` lists the options of this version."
      source: vllm/utils/argparse_utils.py
      examples: ['vllm: error: unrecognized arguments: --disable-log-requests', "TypeError: EngineArgs.__init__() got an unexpected keyword argument 'swap_space'"]
    - id: option-withdrawn
      match: ['(?P<flag>--[a-z][\w-]+|VLLM_\w+).{0,60}(?:no longer (?:supported|available|accepted)|(?:has been|was|is) removed)']
      weight: symptom
      message: ['This vLLM no longer has {flag}.']
      fix: ['Drop {flag}; the line above may name its successor.']
      source: vllm/envs.py
      examples: ['ValueError: VLLM_OLD_SWITCH is no longer supported. Use --new-switch.']

- code: tool-parser-missing
  in_requests: true
  mended: not
  anycard: A profile's `args` can hold both options.
  rules:
    - id: tool-choice-needs-parser
      match:
        - 'tool choice requires --enable-auto'
        - 'requires --tool-call-parser'
        - 'requires tool_parser'
        - 'invalid tool call parser'
        - 'argument --tool-call-parser: invalid choice'
        - 'Tool parser \S+ not found'
      any_level: true
      message: ['Tool calls need a parser for the model''s format, and the server has none, or none of that name.']
      fix: ["Pass both --enable-auto-tool-choice and --tool-call-parser NAME, with the name from the model's card, such as hermes, qwen3_coder, llama3_json or mistral."]
      source: vllm/parser/parser_manager.py
      examples:
        - '{"object":"error","message":"\"auto\" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set","code":400}'
        - 'TypeError: Error: --enable-auto-tool-choice requires --tool-call-parser'

- code: chat-template-missing
  in_requests: true
  mended: not
  anycard: "`anycard check` warns of it before the download."
  rules:
    - id: no-chat-template
      match:
        - 'default chat template is no longer allowed'
        - 'must provide a chat template'
        - 'ChatTemplateResolutionError'
        - 'chat_template is not set'
        - 'No chat template available'
        - 'does not have a chat template'
        - 'supplied chat template.{0,300}(?:looks like a file path|appears path-like)'
      message: ['A chat request needs a chat template, and this model has none, as is usual for a base model.']
      fix: ["Serve the instruct model, pass --chat-template FILE, or use /v1/completions. Check that chat_template.jinja was downloaded."]
      source: vllm/renderers/hf.py
      examples: ['ValueError: As of transformers v4.44, default chat template is no longer allowed, so you must provide a chat template']

- code: garbage-output
  in_requests: true
  mended: not
  anycard: It mends the known misreadings of GPTQ, AWQ, AutoRound and compressed-tensors weights, and no overflow. scripts/smoke.sh catches such replies.
  message: ["The model's numbers have become NaN: float16 overflowed, or the weights were misread."]
  fix: ['Pass --dtype bfloat16 and --kv-cache-dtype bfloat16. If it stays, try --enforce-eager, one rank, and another quantization of the model.']
  rules:
    - id: nan
      match: ['Out of range float values are not JSON compliant', 'probability tensor contains either', 'NaNs? (?:detected |found )?in (?:the )?logits']
      source: Python's json module, and PyTorch's multinomial
      examples: ['ValueError: Out of range float values are not JSON compliant: nan']
    - id: exclamation-marks
      match:
        - '(?:content|text|output|response|answer|reply|assistant|reasoning|->).?(?:[:=] ?| )(?:["''][^"'']{0,300}?)?!{5}'
      unless: 'Segfault'
      any_level: true
      message: &token_0 ['The replies are runs of "!", token 0, which is what NaN logits give: float16 overflowed, or the weights were misread.']
      source: in Qwen's and Llama 3's vocabularies "!" is token 0
      examples: ['{"choices":[{"message":{"role":"assistant","content":"!!!!!!!!!!!!"}}]}']
    - id: bare-exclamation-marks
      match: ['^["'']?!{5,}[."'']*$']
      weight: symptom
      in_requests: false  # Before any progress, such a line is a banner's edge.
      message: *token_0
      source: in Qwen's and Llama 3's vocabularies "!" is token 0
      examples: ['!!!!!!!!!!!!!!!!']

- code: bad-option
  mended: not
  anycard: It keeps vLLM's checks of its options.
  rules:
    - id: context-beyond-the-model
      match: ['is greater than the derived max_model_len']
      read: ['max_model_len \((?P<length>\d+)\) is greater', 'derived max_model_len \(\w+=(?P<most>\d+)']
      message: ['--max-model-len is {length}, and the model was made for {most} tokens.', '--max-model-len is more than the model was made for.']
      fix:
        - Pass --max-model-len {most} or less.
        - For a longer context, raise max_position_embeddings in --hf-overrides, beside the RoPE scaling from the model's card. YaRN's factor alone does not raise it.
      source: vllm/config/model.py
      examples: ['Value error, User-specified max_model_len (65536) is greater than the derived max_model_len (max_position_embeddings=40960 or model_max_length=None']
    - id: bad-value
      match: ['error: argument (?P<flag>-[\w/-]+): (?P<why>.{1,160})']
      weight: symptom
      message: ['vLLM refused {flag}: {why}']
      fix: ['`vllm serve --help=all` gives the values that it takes.']
      source: vllm/utils/argparse_utils.py
      examples: ["vllm serve: error: argument --dtype: invalid choice: 'fp16'"]
    - id: batch-below-context
      match: ['max_num_batched_tokens \((?P<batch>\d+)\) is smaller than max_model_len \((?P<length>\d+)\)']
      message: ['Without chunked prefill a batch must hold a whole prompt, and {batch} tokens is less than the context of {length}.']
      fix: ['Pass --max-num-batched-tokens {length}, or --enable-chunked-prefill.']
      source: vllm/config/scheduler.py
      examples: ['ValueError: max_num_batched_tokens (2048) is smaller than max_model_len (8192).']
    - id: forked-after-init
      match: ['Cannot re-initialize \w+ in forked subprocess', 'before the current process has finished its bootstrapping']
      message: ['The workers were started in a way that the card''s runtime, or the calling script, does not allow.']
      fix: ['Set VLLM_WORKER_MULTIPROC_METHOD=spawn, and in a script put the call under `if __name__ == "__main__":`.']
      source: docs/usage/troubleshooting.md in vLLM, and PyTorch's device initialization
      examples: ['RuntimeError: Cannot re-initialize XPU in forked subprocess.']
