.DEFAULT_GOAL := help
TARGET ?= cpu
TREE ?= work-tree
# Users' values reach recipes through the environment, where they stay text.
override PROFILE := $(value PROFILE)
override BENCH := $(value BENCH)
override BUILD_OPTIONS := $(value BUILD_OPTIONS)
export ARCHS BENCH BUILD_OPTIONS COMPILE IN_IMAGE PREBUILT PROFILE PORT TARGET THOROUGH TREE VERSION

ANYCARD := scripts/anycard
DEV := bin=$$(scripts/venv.sh host dev) && PYTHONPATH=src "$$bin/python"
ENGINE := $(ANYCARD) python --with-tests

.PHONY: help serve build image test test-quick test-engine test-plugin test-formats test-runner test-router test-system \
	test-runner-features test-images test-producers test-tasks bench bench-accuracy bench-host-experts bench-loading bench-router bench-speculation bench-starts bench-tools soak soak-router lint generate catalogue lock patches-check patches-open patches-export patches-try

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 17

serve: ## Serve on this machine's CPU, without Docker: [PROFILE=] [PORT=8000] [VERBOSE=1]
	@exec $(ANYCARD) serve $${PORT:+--port "$$PORT"} $(if $(filter-out 0,$(VERBOSE)),--verbose)

build: ## Build the engine for this machine's CPU
	@$(ANYCARD) build

image: ## Build the image anycard:TARGET: [TARGET=cpu|xpu|rocm|cuda|blackwell] [ARCHS=] [COMPILE=1] [PREBUILT=1]
	@$(ANYCARD) image "$$TARGET"

# Much of each suite waits on one core while an engine starts, so two run at once. Those whose
# jobs can fill both cores go last, so that no core is idle at the end.
test: build ## Run every test: [THOROUGH=1]
	@$(ANYCARD) build --baseline
	@$(MAKE) --no-print-directory --jobs=2 --keep-going \
		test-quick test-system test-router test-plugin test-formats test-runner

test-quick: ## Test the host tool and the planner, without the engine
	@$(DEV) -m pytest -q tests/host tests/kit/test_logic.py

test-engine: test-plugin test-formats ## Test the patched engine and the plugin

test-plugin:
	@$(ENGINE) -m pytest -q tests/kernels
	@$(ENGINE) -m pytest -q tests/engine

test-router: ## Test the router's loading, limits and APIs, with stubs for its engines
	@$(ENGINE) -m pytest -q tests/router

test-formats:
	@$(ANYCARD) build --baseline
	@$(ENGINE) -m pytest -q tests/formats

test-runner: ## Run the GPUs' model runner on this CPU, from prompt to tokens
	@$(ENGINE) -m pytest -q tests/runner/test_runner.py tests/runner/test_host_experts.py

test-runner-features: ## The same with drafting, LoRA, two ranks, an FP8 cache and more (not in `make test`)
	@$(ENGINE) -m pytest -q tests/runner/test_features.py

test-system: ## Serve the real model natively, from a wheel and in a container
	@$(DEV) -m pytest -q tests/system

test-images: ## Build the GPU images on a stand-in base, and audit real wheels (not in `make test`)
	@$(DEV) -m pytest -q tests/images

test-producers: ## Quantize models with five real producers and match them (not in `make test`)
	@$(ENGINE) -m pytest -q -rP  tests/producers

test-tasks: ## Serve real models for tools, embeddings, images and speech (not in `make test`): [IN_IMAGE=1]
	@$(ENGINE) -m pytest -q tests/tasks

.PHONY: kit kit-lock test-kit

test-kit: kit ## Compile and rehearse the kit in a Python like the borrowed machine's (not in `make test`)
	@$(DEV) -m pytest -q tests/kit

kit: ## Pack build/kit, which runs the engine on a borrowed NVIDIA machine
	@bin=$$(scripts/venv.sh host) && PYTHONPATH=src "$$bin/python" -m kit pack

kit-lock: ## Resolve kit/pins.toml into exact files
	@bin=$$(scripts/venv.sh host) && PYTHONPATH=src "$$bin/python" -m kit lock

bench: ## Compare anycard, the baseline engine and llama.cpp on this CPU: [BENCH=--help]
	@bin=$$(scripts/venv.sh host) && PYTHONPATH=src:benchmarks exec "$$bin/python" -m comparison

soak: ## Send 2,000 mixed requests to a server of its own on loopback: [PROFILE=]
	@bin=$$(scripts/venv.sh host dev) && PYTHONPATH=src:tests exec "$$bin/python" benchmarks/soak.py

soak-router: ## Send 500 requests over three models to a router, and kill an engine on the way
	@bin=$$(scripts/venv.sh host dev) && PYTHONPATH=src:tests exec "$$bin/python" benchmarks/router_soak.py

bench-router: ## Time 16 streams through the router, and straight to its engine
	@bin=$$(scripts/venv.sh host dev) && PYTHONPATH=src:tests exec "$$bin/python" benchmarks/router_overhead.py

bench-accuracy: ## Compare SmolLM2's perplexity on each CPU path with its weights dequantized
	@$(ENGINE) -c 'import runpy, sys; sys.path.append("tests"); \
		runpy.run_path("benchmarks/perplexity.py", run_name="__main__")'

bench-host-experts: ## Time the CPU's half of a split MoE layer, against the memory's bandwidth
	@$(ENGINE) benchmarks/host_experts.py

bench-loading: ## Compare the loads of AWQ and GPTQ, and time the checks of a load's values
	@$(ENGINE) benchmarks/loading.py && echo
	@$(ENGINE) benchmarks/value_checks.py

bench-speculation: ## Time SmolLM2-1.7B's edits with and without n-gram drafting: [BENCH=--help]
	@bin=$$(scripts/venv.sh host) && PYTHONPATH=src:benchmarks exec "$$bin/python" benchmarks/speculation.py

bench-starts: ## Time the first token of the baseline, `serve` and the router: [BENCH=--help]
	@bin=$$(scripts/venv.sh host dev) && PYTHONPATH=src:tests exec "$$bin/python" benchmarks/starts.py

bench-tools: ## Measure `check` and `explain`: time, memory, and error against real cards' logs
	@export PYTHONPATH=src:tests && python=$$(scripts/venv.sh host)/python && \
		"$$python" benchmarks/check.py && echo && "$$python" benchmarks/explain.py && echo
	@$(ENGINE) -c 'import runpy, sys; sys.path.append("tests"); \
		runpy.run_path("benchmarks/logged_memory.py", run_name="__main__")'

lint: ## Run ruff on all code, and mypy and import-linter on the source
	@$(DEV) -m ruff check .
	@$(DEV) -m ruff format --check .
	@PYTHONPATH=src "$$(scripts/venv.sh host dev)/lint-imports" --no-cache --no-logo
	@mkdir -p .mypy_cache/site
	@runtime=$$($(DEV) -c 'from anycard.build.environments import runtime; print(runtime())') && \
		ln -sfn "$$runtime"/lib/python3.??/site-packages/torch .mypy_cache/site/torch
	@PYTHONPATH=.mypy_cache/site "$$(scripts/venv.sh host dev)/mypy"

generate: ## Rewrite the files that come from the pinned vLLM and from test runs
	@$(ENGINE) -m anycard_engine.generate.schema
	@$(ENGINE) -m anycard_engine.generate.architectures
	@$(ENGINE) -c 'import sys; sys.path.append("tests"); import support.attention_table as t; t.write()'
	@$(ENGINE) -c 'import sys; sys.path.append("tests"); import support.evidence as e; e.write_page()'

catalogue: ## Rewrite configs/catalogue.json from tools/catalogue/releases.yaml
	@$(ENGINE) -c 'import runpy, sys; sys.path.append("."); \
		runpy.run_module("tools.catalogue", run_name="__main__")'

lock: ## Resolve images/pins.toml into exact files
	@$(DEV) -c 'from anycard.build import locking; locking.update()'

patches-check: ## Check the headers, and that the series applies with no fuzz
	@$(ANYCARD) patches check

patches-open: ## Open the series as commits: [TREE=work-tree]
	@$(ANYCARD) patches open "$$TREE"

patches-export: ## Write those commits back as the series
	@$(ANYCARD) patches export "$$TREE"

patches-try: ## Try the series on another vLLM: VERSION=0.34.0
	@$(ANYCARD) patches try "$${VERSION:?name it, as in VERSION=0.34.0}"
