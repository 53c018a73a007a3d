# Each target sets up what it needs, in .venv/ and .cache/.
PYTHON ?= python3
FUZZ_SEED ?= $(shell date +%s)
BIN := .venv/bin
PIP_INSTALL := pip install --quiet --disable-pip-version-check
CONDA_CREATE := micromamba create --quiet --yes --override-channels --channel conda-forge

.PHONY: demo test lint docs pictures test-page test-real test-clients test-thinker record-thinker test-open-webui test-conformance test-engines record-engines fuzz soak engines

demo: .venv/.installed
	$(BIN)/turnout demo

test: .venv/.dev
	env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest -q -n 4 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-real: .venv/.dev engines .cache/llama-recent/.done .cache/encoders/.done .cache/hermes/.done .cache/deploy-tools/.done \
		.cache/valkey/.done
	$(BIN)/pytest -q --timeout=600 tests/real/test_*.py

docs: .venv/.dev
	$(BIN)/turnout schema > routes.schema.json
	$(BIN)/python -m tests.manual.update

pictures: .venv/.dev
	$(BIN)/python -m tests.page.screenshot docs

test-page: .venv/.dev engines
	$(BIN)/pytest -q --timeout=600 tests/page/test_*.py

test-clients: .venv/.dev engines .cache/llama-recent/.done .cache/hermes/.done \
		 .cache/encoders/.done .cache/clients/.done .cache/python-clients/.done
	$(BIN)/pytest -q --timeout=600 tests/clients/test_*.py

# A hub that refuses the model leaves a note in its place, with which the tests are skipped.
test-thinker: .venv/.dev .cache/llama-recent/.done .cache/thinker/SmolLM3-3B.gguf .cache/python-clients/.done
	$(BIN)/pytest -q -rs --timeout=1200 tests/thinker --thinker=real

record-thinker: .venv/.dev .cache/llama-recent/.done .cache/thinker/SmolLM3-3B.gguf
	rm -f tests/data/thinker.jsonl.gz
	$(BIN)/pytest -q -rs --timeout=1200 tests/thinker/test_replies.py --thinker=record

test-open-webui: .venv/.dev engines .cache/encoders/.done .cache/open-webui/.done
	$(BIN)/pytest -q --timeout=900 tests/clients/with_open_webui.py

test-conformance: .venv/.dev
	ENGINES= $(BIN)/pytest -q -n 4 tests/conformance

ENGINES ?= llamacpp llamacpp-recent router ollama llamacpp-python vllm sglang
needs-llamacpp-recent := .cache/llama-recent/.done
needs-llamacpp-python := .cache/llama-cpp-python/.done
needs-vllm := .cache/parrot/config.json
needs-sglang := .cache/smollm2/config.json
CHOSEN_ENGINES := engines $(foreach each,$(ENGINES),$(needs-$(each)))

test-engines: .venv/.dev $(CHOSEN_ENGINES)
	ENGINES="$(ENGINES)" unshare -rn $(BIN)/pytest -q --timeout=600 tests/conformance

record-engines: .venv/.dev $(CHOSEN_ENGINES)
	$(BIN)/python -m tests.conformance.record $(ENGINES)

fuzz: .venv/.dev
	FUZZ_ROUNDS=3000 FUZZ_SEED=$(FUZZ_SEED) $(BIN)/pytest -q -n 4 --timeout=0 --hypothesis-profile=long \
		tests/test_fuzz.py tests/upstream/test_sse.py tests/chat/test_splitting.py \
		tests/chat/test_calls_in_text.py tests/chat/test_repairs.py

soak: .venv/.dev
	$(BIN)/python -m tests.soak.long_day $(REQUESTS)
	$(BIN)/python -m tests.soak.tenfold
	$(BIN)/python -m tests.soak.neighbours

engines: .cache/llama/.done .cache/ollama/.done .cache/smollm2.gguf

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Turnout needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/$(PIP_INSTALL) -c constraints.txt -e .
	touch $@

.venv/.dev: .venv/.installed
	$(BIN)/$(PIP_INSTALL) -c constraints.txt -e '.[dev]'
	touch $@

.cache/llama/.done:
	$(CONDA_CREATE) --prefix $(CURDIR)/$(@D) 'llama.cpp=9222=cpu*'
	touch $@

.cache/llama-recent/.done:
	bash tests/real/build_llama_server.sh $(@D)
	touch $@

.cache/ollama/.done:
	$(CONDA_CREATE) --prefix $(CURDIR)/$(@D) 'ollama=0.24.0=cpu*'
	touch $@

.cache/llama-cpp-python/.done:
	$(CONDA_CREATE) --prefix $(CURDIR)/$(@D) 'llama-cpp-python=0.3.16' 'llama.cpp=*=cpu*'
	touch $@

vllm := vllm==0.35.0
sglang := sglang==1.0.1

.cache/front-%/.done:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python tests/conformance/cores/install.py $($*)
	touch $@

.cache/parrot/config.json: | .cache/front-vllm/.done
	.cache/front-vllm/bin/python tests/conformance/cores/make_model.py $(@D)

.cache/smollm2/config.json: | .cache/front-sglang/.done
	.cache/front-sglang/bin/hf download HuggingFaceTB/SmolLM2-135M-Instruct --local-dir $(@D) \
		config.json model.safetensors tokenizer.json tokenizer_config.json

.cache/valkey/.done:
	$(CONDA_CREATE) --prefix $(CURDIR)/$(@D) valkey-server=9.1.0
	touch $@

.cache/deploy-tools/.done:
	$(CONDA_CREATE) --prefix $(CURDIR)/$(@D) kustomize=5.8.1 docker-compose=5.5.1
	touch $@

.cache/smollm2.gguf:
	$(PYTHON) -m venv .cache/converter
	.cache/converter/bin/$(PIP_INSTALL) -c constraints.txt gguf ml_dtypes==0.7.0 huggingface_hub numpy safetensors
	.cache/converter/bin/python tests/real/make_test_model.py $@

.cache/thinker/SmolLM3-3B.gguf: | .cache/smollm2.gguf
	.cache/converter/bin/python tests/real/make_thinking_model.py $@

.cache/encoders/.done: .cache/smollm2.gguf
	.cache/converter/bin/python tests/real/make_test_encoders.py $(@D)
	touch $@

.cache/node/.done:
	$(CONDA_CREATE) --prefix $(CURDIR)/$(@D) nodejs=24.16.0
	touch $@

.cache/clients/.done: .cache/node/.done
	PATH="$(CURDIR)/$(<D)/bin:$$PATH" npm install --silent --ignore-scripts --no-package-lock --prefix $(@D) \
		@anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3 opencode-ai@1.19.5 ai@7.1.5 zod@4.6.7 \
		@ai-sdk/openai-compatible@3.0.103 @ai-sdk/openai@4.0.133 @ai-sdk/anthropic@4.0.119 ollama@0.6.4
	touch $@

.cache/python-clients/.done:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/$(PIP_INSTALL) ollama==0.6.5 openai-agents==0.30.0
	touch $@

# It takes several gigabytes, so it is not part of CI.
.cache/open-webui/.done:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/$(PIP_INSTALL) open-webui==0.12.4
	touch $@

.cache/hermes/.done:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/$(PIP_INSTALL) hermes-agent==0.19.0
	touch $@

.PHONY: bench bench-team bench-routing bench-routing-real bench-cache bench-rescue bench-tools bench-loops bench-estimate

PEERS := smg vllm-router litellm
smg := smg==1.13.0
vllm-router := vllm-router==0.1.17
litellm := litellm[proxy]==1.108.22

RELEASE := 07802e9

bench: .venv/.dev $(PEERS:%=.cache/peer-%/.done) .cache/peer-nginx/.done .cache/pgo-python/.done \
		.cache/release-$(RELEASE)/.done
	$(BIN)/python -m tests.bench.compare docs/performance.svg $(RELEASE)

bench-team: .venv/.dev .cache/valkey/.done
	$(BIN)/python -m tests.bench.team

.cache/release-%/.done:
	$(PYTHON) -m venv $(@D)
	git archive --output $(@D)/source.tar.gz --prefix turnout/ $*
	$(@D)/bin/$(PIP_INSTALL) -c constraints.txt $(@D)/source.tar.gz
	touch $@

.cache/peer-%/.done:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/$(PIP_INSTALL) '$($*)'
	touch $@

.cache/peer-nginx/.done:
	$(CONDA_CREATE) --prefix $(CURDIR)/$(@D) nginx=1.31.1
	touch $@

.cache/pgo-python/.done: pyproject.toml constraints.txt
	test -d $(@D) || $(CONDA_CREATE) --prefix $(CURDIR)/$(@D) python=3.11 pip
	$(@D)/bin/$(PIP_INSTALL) -c constraints.txt -e .
	touch $@

# With TRACE=FILE, it replays that trace in place of its own workloads.
bench-routing: .venv/.dev .cache/peer-smg/.done .cache/release-$(RELEASE)/.done
	$(BIN)/python -m tests.bench.routing $(RELEASE) $(if $(TRACE),"$(TRACE)")

bench-routing-real: .venv/.dev engines .cache/llama-recent/.done .cache/peer-smg/.done
	$(BIN)/python -m tests.bench.real_routing

bench-cache: .venv/.dev engines .cache/llama-recent/.done .cache/clients/.done .cache/hermes/.done
	$(BIN)/python -m tests.bench.cache

PROBLEMS ?= 24

bench-rescue: .venv/.dev .cache/llama-recent/.done .cache/thinker/SmolLM3-3B.gguf
	$(BIN)/python -m tests.bench.rescue $(PROBLEMS)
	$(BIN)/python -m tests.bench.budgets $(PROBLEMS)

CASES ?= 200

bench-tools: .venv/.dev .cache/llama-recent/.done .cache/thinker/SmolLM3-3B.gguf .cache/bfcl/.done \
		.cache/peer-forge/.done .cache/release-$(RELEASE)/.done
	$(BIN)/python -m tests.bench.tools $(CASES) $(RELEASE)

# Only its cases and its checker are used, and they need none of its dependencies.
.cache/bfcl/.done: | .venv/.dev
	$(BIN)/$(PIP_INSTALL) --no-deps --upgrade --target $(@D) bfcl-eval==2026.3.23
	touch $@

.cache/peer-forge/.done:
	$(CONDA_CREATE) --prefix $(CURDIR)/$(@D) python=3.12 pip
	$(@D)/bin/$(PIP_INSTALL) forge-guardrails==0.10.0
	touch $@

# FOLDERS holds the texts. By default they are the packages in .venv/.
bench-loops: .venv/.dev
	$(BIN)/python -m tests.bench.loops $(or $(FOLDERS),.venv)

bench-estimate: .venv/.dev
	$(BIN)/python -m tests.bench.estimate
