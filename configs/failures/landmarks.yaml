# Lines that are no cause, and tell how far a start got. Patterns ignore case.

# A server starts, perhaps not for the first time in this log.
start:
  - 'vLLM API server version'
  - '▀ █ +version \d'

# A process got further.
progress:
  - 'Starting to load model'
  - 'Loading (?:safetensors|pt) checkpoint shards'
  - 'Loading (?:model )?weights took'
  - 'Model loading took'
  - 'torch\.compile (?:takes|took)'
  - 'KV cache size: '
  - '# (?:GPU|CPU|cuda|rocm|xpu) blocks'
  - 'Capturing (?:CUDA ?graph|the model)'
  - 'Graph capturing finished'
  - 'init engine \(profile'
  - 'Processed prompts'
  - 'Avg generation throughput: (?!0\.0 )'

ready:
  - 'Application startup complete'
  - 'Uvicorn running on'
  - '^anycard: \S+ is ready at '

# A ready server is told to stop, or gives up. Its processes then trip over one another.
stopping:
  - '^Shutting down(?: FastAPI HTTP server)?\.?$'
  - 'shutdown triggered'
  - 'received signal=SIG(?:TERM|INT)'
  - '^(?:\^C|KeyboardInterrupt)'
  - 'Gracefully stopping'

# The server answered a request, if only to refuse it.
answered:
  - '"POST /\S* HTTP/[\d.]+" [24]\d\d'

# What clients sent: never a cause, and never put in a report.
private:
  - 'Received request \S+ prompt'
  - 'Request \S+ details: prompt'

# Exceptions that a healthy server prints.
harmless:
  - '^(?:asyncio\.\S*)?(?:CancelledError|KeyboardInterrupt|SystemExit|GeneratorExit)'
  - 'ClientDisconnect'
  - 'MessageFactory. object has no attribute'
  - 'maximum context length is'
  - 'is longer than the maximum model length'
  - '''max_(?:completion_)?tokens''.{0,40} is too large'
  - 'The model `[^`]*` does not exist'
  - 'VLLMValidationError'
  - '^KeyError: ''/(?:psm_|mp-)'

# Logged as errors by a start that then goes on without the thing.
optional:
  - 'Error retrieving (?:safetensors|file list)'
  - 'Failed to import Triton kernels'
  - '^Cannot use FA version'
  - '\[Autotuner\]: Skipping tactic'
  - '^Dumping (?:input data|scheduler)'

# What follows a failure elsewhere.
aftermath:
  - 'Engine ?core (?:initialization failed|failed to start|encountered|proc \S+ died)'
  - 'Engine process failed to start'
  - 'WorkerProc (?:initialization failed|failed|hit an exception)'
  - 'Worker (?:proc \S+ died|failed with error '''', please|\S+ pid \d+ died)'
  - 'Engine(?:Dead|Generate)Error'
  - '^AsyncLLM output_handler failed'
  - 'serving\._StreamError: The server had an error'
  - 'Background loop (?:has errored|is stopped)'
  - 'Task finished unexpectedly'
  - 'Executor failed'
  - 'failed to be inspected'
  - 'Error raised in subprocess|^Error in inspecting model'
  - '^RuntimeError: (?:cancelled|Event loop is closed)'
  - '^(?:BrokenPipe|EOF|ConnectionReset)Error'
  - 'Connection (?:closed|reset) by peer'
  - 'ChildFailedError'
  - 'exited with code [1-9]'
  - 'Main process exited, code=\w+, status=[1-9]'
  - '^\S*API(?:Connection|Timeout|Status)?Error: |^openai\.InternalServerError'
  - '^\S*(?:ConnectionRefused|ClientConnector|ServerDisconnected|RemoteProtocol)Error'
  - '^zmq\.error\.(?:ContextTerminated|ZMQError: (?:Socket operation on non|Context was term|Operation not supp))'
  - 'sys\.meta_path is None'
  - '^\S*(?:ActorDied|RayActor|ProcessExited)(?:Error|Exception)'
  - '^anycard: (?:the engine is not started again|\S+ did not start: |it does not answer|nothing was downloaded)'
  - 'Server (?:process )?(?:exited|died) unexpectedly'

# A process that says this is past saving, whatever the API server still answers.
fatal:
  - '^EngineCore (?:failed to start|encountered a fatal error|hit an exception)'
  - '^WorkerProc (?:failed|hit an exception)'
  - '^(?:Worker|Engine core) proc \S+ died'
  - '^Engine background task failed'

# Frames at the top of a process. An exception that reaches one has ended that process.
uncaught:
  - 'multiprocessing/process\.py", line \d+, in _bootstrap$'
  - '(?:bin/vllm|/api_server\.py)", line \d+, in <module>$'

# Frames of code that tears an engine down.
cleanup:
  - ', in (?:__del__|shutdown|_exitfunc|_cleanup\w*|destroy_\w+)$'

# Frames of work that the engine can do without.
incidental:
  - ', in (?:load_plugins_by_group|_report_usage\w*|_report_continu\w*|_has_module)$'

# What repeats another process's failure.
relayed:
  - 'Worker failed with error'
  - '^ray\.exceptions\.RayTaskError'
  - 'CalledProcessError.{0,200}models\.registry'
  - 'remote process exited'

# Exceptions that code catches as a matter of course.
control_flow:
  - '^\S*(?:KeyError|StopIteration|StopAsyncIteration|Empty|Again|WouldBlock|EndOfStream)\b'

# Each warning, if a rule knows it, is the cause of a later failure that matches its symptom.
consequences:
  - warning: 'Failed to import (?:from )?vllm\._(?:core_)?C\w* with (?!ModuleNotFound)'
    symptom: '_OpNamespace|Tried to instantiate class|operator _\w*C::\S+ does not exist|''_\w*C'' object has no|^NameError'
  - warning: 'XPU device count is zero|CUDA initialization: |Failed to initialize (?:NVML|amdsmi)'
    symptom: 'Failed to infer device type|Device string must not be empty|UnspecifiedPlatform|No (?:CUDA|HIP|XPU) \w+ are available'
  - warning: 'is not compatible with the current PyTorch installation'
    symptom: 'BLAS_STATUS_(?!ALLOC)|Segmentation fault|Segfault|PassManager::run failed'
  - warning: 'Triton (?:not installed or not compatible|is installed but 0 active)'
    symptom: '.function. object is not subscriptable|Triton\w*Placeholder|module .triton[\w.]*. has no attribute'
  - warning: 'Failed to import Triton kernels'
    symptom: '^NameError|triton_kernels'

# Native code that crashed. Like an exception, this comes before the other ranks' time-outs.
crash:
  - '^(?:\S+: line \d+: +\d+ )?Segmentation fault'
  - 'Segfault encountered'
  - 'Fatal Python error'
  - 'LLVM ERROR'
  - 'Assertion [`''].{1,400}[`''] failed'
  - 'Caught signal \d'
  - '^(?:double free or corruption|(?:free|malloc|munmap_chunk)\(\): |corrupted (?:size|double))'

# The last words of a library, when only an aftermath follows them.
complaint:
  - '\b(?:error|fatal|failed|failure|abort(?:ed|ing)?|panicked)\b'

# Other failures that are no Python exception.
failure:
  - '^(?:[\w.-]+(?: serve)?: )?(?:fatal )?error: '
  - 'Segmentation fault'
  - '\(core dumped\)'
  - '\*\*\* SIG(?:SEGV|ABRT|ILL|FPE) received'
  - 'terminate called'
  - 'Error response from daemon'
  - 'command not found'
  - '^Value error, '
  - '^(?:CUDA|HIP) error'
  - 'panicked at'
  - ''' object has no attribute '

# The first pattern to give a name wins.
facts:
  - 'LLM engine \(v(?P<version>\d[\w.+-]*)\)'
  - 'vLLM (?:API server )?version *:? (?P<version>\d[\w.+-]*\w)'
  - '█ +version (?P<version>\d[\w.+-]*)'
  - '/vllm-(?P<version>\d+\.\d+[\w.+]*)-py'
  - 'detected platform (?P<platform>cuda|rocm|xpu|cpu)'
  - 'device_config=(?P<platform>xpu|cpu)'
  - '(?P<card>NVIDIA[ _](?:GeForce[ _])?(?:[RG]TX[ _](?:PRO[ _])?A?\d{4}(?:[ _](?:Ti|SUPER|Laptop|Ada|D\b))*|G?[ABHL]\d{1,3}S?(?![a-z\d])))'
  - '(?P<card>Radeon[ _](?:RX|AI[ _]PRO|PRO)[ _][RW]?\d{4}(?:[ _](?:XTX|XT|GRE))?)'
  - '(?P<card>Instinct[ _]MI\d+[XA]?)'
  - '(?P<card>Arc(?:\(TM\))?[ _](?:Pro[ _])?[AB]\d{2,3})'
  - '(?P<card>Tesla[ _][A-Z]\d+)'
  - '(?P<card>RTX ?(?:PRO )?\d{4}(?: Ti)?)'
  - 'with CUDA capability (?P<arch>sm_\d+)'
  - '(?:GPU arch ?:|gcnArchName\W+|for arch) ?(?P<arch>gfx\w+)'
  - 'with config: model=''(?P<model>[^'']{1,300})'''
  - '''model(?:_tag)?'': ''(?P<model>[^'']{1,300})'''
  - 'Starting to load model (?P<model>\S{1,300}?)\.\.\.'
  - '█ +model +(?P<model>\S{1,300})'
  - 'vllm serve +(?P<model>[\w.~-]*/[\w./-]{1,300})'
  - 'Resolved architecture: (?P<architecture>\w+)'
  - ', quantization=''?(?!None)(?P<quantization>[\w-]+)'
  - '''quantization'': ''(?P<quantization>[\w-]+)'
  - 'Using (?P<kernel>\w+?)LinearKernel'
  - ', dtype=torch\.(?P<dtype>\w+), max_seq_len'
  - 'tensor[_-]parallel[_-]size(?:=|'': | )(?P<ranks>\d{1,4})\b'
  - 'pipeline[_-]parallel[_-]size(?:=|'': | )(?P<stages>\d{1,4})\b'
  - '(?:max_seq_len=|Using max model len |''max_model_len'': )(?P<length>\d{1,9})'
  - 'gpu[_-]memory[_-]utilization`?(?:=|'': | )(?P<utilization>[01]\.\d+)'
  - '(?:Model loading|Loading model weights) took (?P<weights>[\d.]+) ?Gi?B'

# Where the log does not name its platform. AMD's builds say "CUDA" too, so it comes last.
platforms:
  rocm: 'HIP (?:error|out of)|librccl|rocblas|hipError|hipIpc|hsa_status|\bgfx\d{3}|Radeon|\+rocm|/rocm\.py|/dev/kfd'
  xpu: 'XPU out of|level_zero|oneCCL|CCL_ERROR|UR_RESULT|xpu_worker|xpu:\d|\+xpu|Arc\(TM\)|sym_int4|neo/shared|sycl::'
  cuda: 'NVIDIA|GeForce|libnccl|\bsm_?\d{2}|ptxas|nvcc|CUDA error|cudaDriverVersion'

# moe_intermediate_size, by a part of the model's name.
expert_widths:
  Qwen3-235B-A22B: 1536
  Qwen3-30B-A3B: 768
  Qwen3-Coder-30B-A3B: 768
  Qwen3-Coder-480B-A35B: 2560
  Qwen3-Next-80B-A3B: 512

# In the middle of a long log only lines with these words are read, the most telling first.
trouble: ['error: ', 'anycard: ', ' fatal', 'error', 'exception', 'fail', 'ccl warn', 'killed', 'memory',
          'support', 'cannot', 'no platform', 'not ', 'must ', 'require', 'timeout', 'fault', 'denied',
          'exited', 'abort', 'interrupt', 'core dumped', 'blocks: 0', '!!!!!', 'with config', 'linearkernel']
# And the last line with each of these.
stages: ['api server version', 'startup complete', '"post /', 'loading took', 'checkpoint shards',
         'generation throughput']
