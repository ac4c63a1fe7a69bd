PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint format soak bench clean

demo: .venv/ready
	$(BIN)/python examples/code_audit.py $(ARGS)

test: .venv/ready
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

format: .venv/ready
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

soak: .venv/ready
	KILLS=200 $(BIN)/pytest tests/soak -o faulthandler_timeout=0 --actorkit-runs=25000 -rP $(ARGS)

bench: .venv-bench/ready
	.venv-bench/bin/python benchmarks/run.py $(ARGS)

clean:
	rm -rf .venv .venv-bench

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# The peers get an environment of their own, so that their pins never touch ours.
.venv-bench/ready: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --editable '.[all]' --requirement benchmarks/requirements.txt
	touch $@
