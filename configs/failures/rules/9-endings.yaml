# Guesses for a process that died without a word. Each goes by its signal, or by how far it got.

- code: gpu-fault
  weight: ending
  mended: not
  anycard: "`anycard verify` tests each quantized kernel on this machine's card."
  rules:
    - id: ended-by-a-signal
      match: ['core proc\(s\): \{[^}]*: -(?:6|11)\b', 'exit ?code:? -(?:6|11)\b', 'exited with code (?:134|139)', 'status=(?:6/ABRT|11/SEGV)']
      log_lacks: 'detected platform cpu|device_config=cpu'
      message: ["A process crashed in native code, most often a kernel or the card's driver, and left no traceback."]
      fix: ['Set PYTHONFAULTHANDLER=1 to see where. Try --enforce-eager and one card, and look in `dmesg` for a driver reset.']
      source: vllm/v1/engine/utils.py gives a dead process's signal as a negative exit code
      examples: ["RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {'EngineCore': -11}"]

- code: oom
  weight: ending
  mended: not
  anycard: "`anycard check` sets the weights against the card's memory."
  rules:
    - id: ended-in-the-load
      match: ['Engine core initialization failed', 'Engine process failed to start', 'WorkerProc initialization failed', 'Worker proc \S+ died']
      log: 'Loading \w+ checkpoint shards'
      log_lacks: 'weights took|loading took|WorkerProc failed to start'
      message: ["A process died without a word while the weights loaded. Most often the kernel killed it because the machine's memory ran out."]
      fix: ["Look in `dmesg` for `Killed process`. If it is there, free some RAM, raise the container's or WSL's memory limit, or add swap."]
      source: Linux's out-of-memory killer sends SIGKILL, which leaves no traceback
      examples: ["Loading safetensors checkpoint shards:  21% Completed | 8/39 [00:05<00:20, 2.00s/it]\nRuntimeError: Engine core initialization failed."]
    - id: ended-while-serving
      match: ['EngineDeadError: EngineCore encountered an issue']
      log: 'engine core exited unexpectedly'
      log_lacks: 'EngineCore (?:encountered a fatal|hit an exception)|WorkerProc|has run no step|Segfault|Fatal Python error'
      message: ["The engine's process died without a word while it served. Most often the kernel killed it because the machine's memory ran out."]
      fix: ["Look in `dmesg` for `Killed process`. If it is there, free some RAM, load fewer models at once, or raise the container's or WSL's memory limit."]
      source: vllm/v1/engine/core_client.py logs no exit code for a dead EngineCore
      examples: ["MPClient: engine core exited unexpectedly; starting cleanup\nvllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue. See stack trace (above) for the root cause."]
