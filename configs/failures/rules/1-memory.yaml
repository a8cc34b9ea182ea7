- code: mamba-cache-too-small
  mended: not
  anycard: "`anycard check` works out the memory before the download."
  rules:
    - id: mamba-blocks
      match: ['exceeds (?:the )?available Mamba cache blocks', 'Mamba cache.{0,40}(?:too small|insufficient|not enough)']
      read: ['max_num_seqs \((?P<sequences>\d+)\) exceeds', 'Mamba cache blocks \((?P<blocks>\d+)\)']
      message:
        - Each running sequence needs one Mamba cache block, and there are {blocks} for {sequences} sequences.
        - Each running sequence needs one Mamba cache block, and there are too few.
      fix:
        - Pass --max-num-seqs {blocks} or less.
        - A higher --gpu-memory-utilization makes room for more than a lower --max-num-seqs allows.
      source: vllm/config/compilation.py
      examples: ['ValueError: max_num_seqs (512) exceeds available Mamba cache blocks (97).']
    - id: mamba-graph-capture
      match: ['^AssertionError']
      within: 'num_cache_lines >= batch'
      message: [Graph capture ran more sequences than the Mamba cache has blocks.]
      fix: ['Lower --max-num-seqs and --max-cudagraph-capture-size, or raise --gpu-memory-utilization.']
      source: vllm/model_executor/layers/mamba/ops/causal_conv1d.py
      examples: ["File \"causal_conv1d.py\", line 9, in causal_conv1d_update\n  assert num_cache_lines >= batch\nAssertionError"]

- code: kv-cache-too-small
  mended: not
  anycard: "`anycard check` gives the longest context that fits, before the download."
  rules:
    - id: kv-cache-below-context
      match:
        - 'larger than the maximum number of tokens'
        - 'that can be stored in (?:the )?KV cache'
        - 'KV cache is needed'
        - 'larger than the available KV cache'
        - 'To serve at least one request with'
      read:
        - 'max seq len \((?P<length>[\d,]+)\)'
        - 'stored in (?:the )?KV cache \((?P<capacity>[\d,]+)\)'
        - 'estimated maximum model length is (?P<capacity>\d+)'
        - '\((?P<needed>[\d.]+) Gi?B KV cache is needed'
        - 'available KV cache memory \((?P<available>[\d.]+) Gi?B'
      message:
        - One request of {length} tokens needs {needed} GiB of KV cache, and only {available} GiB is left for it.
        - The context is {length} tokens, and the KV cache holds only {capacity}.
        - The KV cache cannot hold one request of the full context length.
      fix:
        - Pass --max-model-len {fitting_length} or less.
        - The full context needs {lacking} GiB more on each rank.
        - For a longer --max-model-len, raise --gpu-memory-utilization (or --kv-cache-memory-bytes, if set), add cards, or halve the cache with --kv-cache-dtype fp8 if `anycard check` says that the card takes it for this model.
      source: vllm/v1/core/kv_cache_planning.py
      examples:
        - "ValueError: The model's max seq len (32768) is larger than the maximum number of tokens that can be stored in KV cache (9104)."
        - "ValueError: To serve at least one request with the models's max seq len (40960), (5.62 GiB KV cache is needed, which is larger than the available KV cache memory (2.10 GiB)."
    - id: no-room-for-kv-cache
      match:
        - 'No available memory for the cache blocks'
        - 'not enough GPU memory available to serve even'
        - 'leaving none for the KV cache'
        - 'left no memory for the KV cache'
        - '(?:insufficient|not enough) (?:GPU )?memory (?:for|to allocate) (?:the )?KV.cache'
      read: ['Available KV cache memory: -(?P<short>[\d.]+) GiB']
      message: &no_room
        - The weights and working memory overrun vLLM's share by {short} GiB, which leaves nothing for the KV cache.
        - The weights and working memory use all of vLLM's share, which leaves nothing for the KV cache.
      fix: &make_room
        - Raise --gpu-memory-utilization, and cut working memory with --enforce-eager and a lower --max-num-seqs, --max-num-batched-tokens or --max-model-len.
        - The weights take {weights} GiB a rank.
        - If the weights alone nearly fill the card, use a smaller checkpoint or more cards.
      source: vllm/v1/core/kv_cache_planning.py
      examples: ['ValueError: No available memory for the cache blocks. Try increasing `gpu_memory_utilization`.']
    - id: kv-cache-below-zero
      match: ['Available KV cache memory: -(?P<short>[\d.]+) GiB', '# (?:GPU|cuda|rocm|xpu) blocks: 0,']
      weight: omen
      message: *no_room
      fix: *make_room
      source: https://github.com/intel/llm-scaler/issues/616
      examples: ['INFO 01-02 03:04:05 [gpu_worker.py:1] Available KV cache memory: -1.50 GiB']

- code: gpu-memory-not-free
  mended: not
  anycard: It cannot free another process's memory.
  rules:
    - id: memory-taken-at-start
      match:
        - 'Free memory on device.{0,80}is less than'
        - 'less than desired (?:GPU|CPU|XPU) memory utilization'
        - 'Available memory on node.{0,90}is less than'
        - 'Externally held weights on device'
      read: ['\((?P<free>[\d.]+)/(?P<total>[\d.]+) GiB\) on (?:startup|kv cache)']
      message:
        - Only {free} of {total} GiB was free at the start, less than vLLM was told to take; {taken} GiB is in use.
        - Less memory was free at the start than vLLM was told to take.
      fix:
        - Stop what holds the memory, often an earlier server or the desktop; with less held, a lower --gpu-memory-utilization also does.
        - As things stand, --gpu-memory-utilization {fitting_utilization} fits.
        - cuda: "`nvidia-smi` lists the processes on NVIDIA."
        - rocm: "`amd-smi process` lists them on AMD."
        - xpu: "`xpu-smi ps` lists them on Intel."
      source: vllm/v1/worker/utils.py
      examples:
        - 'ValueError: Free memory on device (19.1/23.56 GiB) on startup is less than desired GPU memory utilization (0.9, 21.2 GiB).'
        - 'ValueError: Available memory on node 0 (3.1/15.6 GiB) on kv cache allocation is less than requested memory for kv (8.0 GiB).'
    - id: memory-changed-while-profiling
      match: ['Error in memory profiling']
      message: [Another process took or released memory on the card while vLLM measured it.]
      fix: ['Start one server at a time on a card, or fix the cache size with --kv-cache-memory-bytes.']
      source: vllm/v1/worker/gpu_worker.py
      examples: ['AssertionError: Error in memory profiling. Initial free memory 20.1 GiB, current free memory 22.0 GiB.']

- code: shm-too-small
  mended: fully
  anycard: Its containers are given a large /dev/shm.
  message:
    - vLLM needs {required} MiB of /dev/shm, and {left} MiB is free.
    - /dev/shm is too small for the ranks' shared memory; a container gets 64 MiB by default.
  fix:
    - "Here that means --shm-size={shm_gib}g."
    - "Enlarge it: `docker run --shm-size=16g` or --ipc=host, `shm_size: 16g` in compose, or a memory-backed emptyDir at /dev/shm in Kubernetes."
  rules:
    - id: shm-full
      match:
        - 'Error while (?:creating|attaching to) shared memory segment(?!.{0,120}No such file)'
        - 'Insufficient space in /dev/shm'
        - 'failed to extend /dev/shm'
        - '/dev/shm.{0,120}No space left'
        - 'No space left.{0,60}(?:/dev/shm|/psm_)'
        - 'posix_fallocate failed'
        - 'insufficient shared memory \(shm\)'
        - 'unable to (?:allocate shared memory|write to file </torch_)'
      any_level: true
      read: ['(?P<required>\d+) MiB required, (?P<left>\d+) MiB free']
      source: vllm/distributed/device_communicators/shm_broadcast.py, and NCCL
      examples:
        - 'RuntimeError: Insufficient space in /dev/shm for a queue: 240 MiB required, 63 MiB free.'
        - 'box:81:81 [1] misc/shmutils.cc:72 NCCL WARN Error: failed to extend /dev/shm/nccl-a1B2c3 to 9637892 bytes'
    - id: shm-allocation
      match: ['No space left on device', 'Cannot allocate memory']
      within: 'shared_memory\.py|shm_broadcast\.py|shm_open|SemLock|_share_(?:fd|filename)'
      source: vllm/distributed/device_communicators/shm_broadcast.py
      examples: ["File \"multiprocessing/shared_memory.py\", line 9, in __init__\n  os.ftruncate(self._fd, size)\nOSError: [Errno 28] No space left on device"]
    - id: bus-error
      match: ['Bus error', 'SIGBUS', 'exited with code 135', 'exit code: -7\b']
      weight: symptom
      message: ['A process died of a bus error, which usually means that /dev/shm is full.']
      source: Linux raises SIGBUS on a write to a mapped file that a full tmpfs cannot back
      examples: ['Fatal Python error: Bus error']

- code: oom
  mended: not
  anycard: "`anycard check` says whether the weights and the context fit, before the download. For a quantized MoE model that does not, it finds the --host-experts that keeps the rest in RAM."
  read:
    - 'Tried to allocate (?P<wanted>[\d.]+ [KMG]iB)'
    - 'total capa[a-z]+ of (?P<capacity>[\d.]+ GiB)'
    - '(?P<capacity>[\d.]+ GiB) total capacity'
    - 'of which (?P<unused>[\d.]+ (?:bytes|[KMG]iB)) is free'
    - '(?P<allocated>[\d.]+ (?:bytes|[KMG]iB)) is allocated by PyTorch'
    - '(?P<reserved>[\d.]+ (?:bytes|[KMG]iB)) is reserved by PyTorch'
    - 'with (?P<sequences>\d+) dummy requests'
  rules:
    - id: weights-fill-the-card
      match: &out_of_memory
        - '(?:CUDA|HIP|XPU|GPU)(?: (?:driver |runtime )?error:| failure(?: \d+)?)? .?out of memory'
        - 'OutOfMemoryError'
        - 'Out of memory while warming up'
        - 'OUT_OF_(?:DEVICE_MEMORY|RESOURCES)'
        - '(?:hipError|cudaError)(?:OutOfMemory|MemoryAllocation)'
        - 'CUDA_ERROR_OUT_OF_MEMORY'
        - 'BLAS_STATUS_ALLOC_FAILED'
        - 'Error \[(?:CUDA|HIP)\]: .{0,20}out of memory'
        - 'Allocation is out of device memory'
        - 'not enough GPU memory(?! available to serve)'
        - 'cudaMalloc failed|hipMalloc failed'
        - 'out of memory\. Tried to allocate'
        - 'HSA_STATUS_ERROR_OUT_OF'
        - 'CUDNN_STATUS_ALLOC_FAILED'
        - 'can ?not allocate (?:a )?memory block (?:with size )?larger than'
        - 'API returns: -[56] '
        - 'Failed to (?:HIP|CUDA) (?:calloc|malloc)'
      needs: weights_fill
      message: ['The model is too large for the card: its weights take {weights_fill}, which leaves no room to run it.']
      fix: &smaller_model
        - &others_hold Other processes hold about {held_by_others} GiB of the card, so stop them first.
        - Use a smaller or more tightly quantized checkpoint, more cards, or --cpu-offload-gb, and check that nothing else holds the card.
        - --max-model-len and --gpu-memory-utilization do not change what the weights take.
      source: PyTorch's allocators, and vllm/v1/worker/gpu_model_runner.py
      examples: ["INFO 01-02 03:04:05 [a.py:1] Model loading took 15.5 GiB\ntorch.OutOfMemoryError: HIP out of memory. GPU 0 has a total capacity of 15.92 GiB"]
    - id: oom-in-warm-up
      match: *out_of_memory
      within: 'warming up|_dummy_sampler_run|capture_model'
      message: ['The card ran out of memory in the warm-up, after the weights had loaded.']
      fix:
        - Pass --max-num-seqs {half_the_sequences} or less.
        - Leave more room with a lower --gpu-memory-utilization or --max-num-seqs, or skip graph capture with --enforce-eager.
      source: vllm/v1/worker/gpu/pool/pooling_runner.py, and the sampler's warm-up
      examples: ['RuntimeError: CUDA out of memory occurred when warming up sampler with 256 dummy requests.']
    - id: oom-in-load
      match: *out_of_memory
      within: 'in (?:load_model|create_weights|load_weights|process_weights_after_loading)\b|Failed to load model'
      message: &no_fit
        - "The weights do not fit: the card, of {capacity}, ran out of memory while they loaded."
        - "The weights do not fit: the card ran out of memory while they loaded."
      fix: *smaller_model
      source: PyTorch's allocators, under vllm/model_executor/model_loader/base_loader.py
      examples: ["File \"linear.py\", line 9, in create_weights\n  torch.empty(size)\ntorch.OutOfMemoryError: HIP out of memory."]
    - id: oom-before-the-load-ends
      match: *out_of_memory
      log: 'Starting to load model'
      log_lacks: 'loading (?:model weights )?took|KV cache size|startup complete'
      unless: 'ray\.exceptions\.OutOfMemory'
      message: *no_fit
      fix: *smaller_model
      source: vllm/v1/worker/gpu_model_runner.py logs the load's start and its end
      examples: ["INFO 01-02 03:04:05 [a.py:1] Starting to load model a/b...\ntorch.OutOfMemoryError: XPU out of memory."]
    - id: oom-on-card
      match: *out_of_memory
      unless: 'ray\.exceptions\.OutOfMemory'
      message:
        - The card, of {capacity}, ran out of memory when asked for {wanted} more.
        - The card ran out of memory.
      fix:
        - *others_hold
        - Leave more room with a lower --gpu-memory-utilization, --max-num-batched-tokens, --max-num-seqs or --max-model-len.
        - The weights take {weights} GiB a rank.
        - If the weights alone nearly fill the card, use a smaller checkpoint or more cards.
      source: https://github.com/intel/llm-scaler/issues/348
      examples:
        - 'torch.OutOfMemoryError: XPU out of memory. Tried to allocate 1.50 GiB. GPU 0 has a total capacity of 11.33 GiB.'
        - 'RuntimeError: level_zero backend failed with error: 40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)'
        - "box:7:7 [0] NCCL WARN Cuda failure 2 'out of memory'"
    - id: oom-on-host
      match:
        - 'DefaultCPUAllocator: (?:can.t allocate|not enough) memory'
        - 'Cannot allocate memory'
        - '\[Errno 12\]'
        - 'std::bad_alloc'
        - '^MemoryError'
        - 'OUT_OF_HOST_MEMORY'
        - 'OOMKilled(?!\W+false)'
        - 'oom-kill'
        - 'Out of memory: Killed process'
        - 'node (?:was )?running low on memory'
        - 'unable to mmap \d+ bytes.{0,300}\(12\)'
        - 'Too large swap space'
        - 'paging file is too small'
        - 'Killed signal terminated program'
      unless: 'ibv_'
      message: ["The machine's own memory ran out, not the card's."]
      fix: &more_ram ["Free or add RAM or swap, or raise the container's memory limit. Each rank needs its own share."]
      source: PyTorch's CPU allocator, and Linux's out-of-memory killer
      examples:
        - 'RuntimeError: [enforce fail at alloc_cpu.cpp:117] err == 0. DefaultCPUAllocator: can''t allocate memory'
        - 'ValueError: Too large swap space. 16.00 GiB out of the 15.50 GiB total CPU memory is allocated for the swap space.'
    - id: killed
      match: ['^(?:.{0,80} \d+ )?Killed(?: {1,30}\S.*)?$', 'exited with code 137', 'exit ?code:? -9\b', 'core proc\(s\): \{[^}]*-9\}', 'status=9/KILL']
      log_lacks: 'Gracefully stopping|Shutting down FastAPI|Application shutdown complete|Got fatal signal from worker'
      weight: symptom
      message: ["The engine was killed from outside, most often by the kernel when the machine's memory runs out; `dmesg` would say so."]
      fix: *more_ram
      source: Linux's out-of-memory killer sends SIGKILL
      examples: ['vllm-1 exited with code 137', "RuntimeError: Engine core initialization failed. Failed core proc(s): {'EngineCore_0': -9}"]
