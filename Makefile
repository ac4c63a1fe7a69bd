PYTHON ?= python3
BIN := .venv/bin
TEST = $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal $(ARGS)
SERVERS = PATH="$(CURDIR)/.servers/llama/bin:$(CURDIR)/.servers/postgres/bin:$$PATH:/usr/sbin"
SOAK = $(BIN)/pytest -o faulthandler_timeout=0 -rP $(ARGS)

NEWEST_PYTHON := 3.15
# To avoid the large CUDA build, install PyTorch's CPU build of this version into .venv first.
TORCH ?= torch==2.13.0

.PHONY: demo docs test test-all test-newest servers lint format soak bench bench-models clean

demo: .venv-demo/ready
	.venv-demo/bin/python examples/code_audit.py $(ARGS)

# Many tests start a process. With PYTHONDONTWRITEBYTECODE, each would compile the source.
test: .venv/ready
	$(BIN)/python -m compileall -q actorkit supervisors mailboxes
	$(TEST) --ignore=tests/servers -m "not slow"

test-all: test .venv/has-transformers
	$(TEST) --ignore=tests/servers -m slow
	$(SERVERS) $(BIN)/pytest tests/servers

# fastembed has no wheels for the newest Python yet, so the tests of memory are left out.
test-newest: .venv-newest/ready
	.venv-newest/bin/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal $(or $(ARGS), \
		$(addprefix tests/,mailboxes supervisors core tools guards flow durable store testing))

servers: .servers/llama/bin/llama-server .servers/smol.gguf .servers/postgres/bin/postgres

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

docs: .venv/ready
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

format: .venv/ready
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

soak: .venv/ready
	$(SOAK) --actorkit-runs=25000 tests/soak/test_simulated.py tests/soak/test_asyncio_stress.py
	$(SOAK) --actorkit-runs=2000 tests/testing/test_no_false_alarms.py
	KILLS=200 $(SOAK) --actorkit-runs=3000 tests/soak/test_kills.py
	KILLS=300 $(SOAK) --actorkit-runs=20000 tests/soak/test_deploys.py
	ENDURANCE=1200 $(SOAK) tests/soak/test_endurance.py
	FAULTS=100 NATS_SERVERS=3 $(SERVERS) $(SOAK) tests/servers/test_cluster_faults.py -k bank

bench: .venv-bench/ready
	$(SERVERS) .venv-bench/bin/python benchmarks/run.py $(ARGS)

# A llama-server on the PATH is preferred, because conda-forge's build does not use AVX2.
bench-models: .venv/ready $(addprefix .servers/,smol-1.7b.gguf smolvlm.gguf smolvlm-mmproj.gguf)
	command -v llama-server || $(MAKE) .servers/llama/bin/llama-server
	$(BIN)/pip install --quiet pillow
	PATH="$$PATH:$(CURDIR)/.servers/llama/bin" $(BIN)/python benchmarks/real_models.py $(ARGS)

clean:
	rm -rf .venv .venv-bench .venv-demo .venv-newest .servers site

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv/has-transformers: .venv/ready
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable '.[transformers]'
	touch $@

.venv-newest/ready: pyproject.toml | .servers/python/bin/python
	.servers/python/bin/python -m venv .venv-newest
	.venv-newest/bin/pip install --quiet --editable '.[test]'
	touch $@

.servers/python/bin/python:
	micromamba create --yes --quiet --prefix $(CURDIR)/.servers/python --channel conda-forge python=$(NEWEST_PYTHON)

# To use a llama.cpp of your own, put it on the PATH and make only .servers/smol.gguf.
.servers/llama/bin/llama-server:
	micromamba create --yes --quiet --prefix $(CURDIR)/.servers/llama --channel conda-forge 'llama.cpp=*=cpu*'

.servers/postgres/bin/postgres:
	micromamba create --yes --quiet --prefix $(CURDIR)/.servers/postgres --channel conda-forge postgresql pgvector

.servers/smol-1.7b.gguf: CONVERT = --model HuggingFaceTB/SmolLM2-1.7B-Instruct --precision Q4_0
.servers/smolvlm.gguf: CONVERT = --model HuggingFaceTB/SmolVLM-256M-Instruct
.servers/smolvlm-mmproj.gguf: CONVERT = --model HuggingFaceTB/SmolVLM-256M-Instruct --mmproj

.servers/%.gguf: | .venv/ready
	mkdir -p .servers
	$(BIN)/pip install --quiet gguf huggingface_hub
	$(BIN)/python tests/servers/to_gguf.py $@.part $(CONVERT)
	mv $@.part $@

# The peers get an environment of their own, so that their pins never touch ours.
.venv-bench/ready: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --editable '.[agents,cluster,dashboard,testing]' --requirement benchmarks/requirements.txt
	touch $@
