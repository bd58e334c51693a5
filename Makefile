PYTHON ?= python3
BIN := .venv/bin
SETUP := pyproject.toml setup.py clipdiet/runtime/_native.c $(wildcard native/*)

.PHONY: demo test lint fuzz

demo: .venv/.demo
	$(BIN)/clipdiet demo $(if $(DATA),"$(DATA)")

test: lint
	$(BIN)/pytest

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: .venv/.test
	$(BIN)/pytest tests/native -k fuzzed --fuzz-rounds 200000

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.demo: $(SETUP) | $(BIN)/pip
	$(BIN)/pip install -e ".[build]"
	touch $@

.venv/.test: $(SETUP) | $(BIN)/pip
	$(BIN)/pip install -e ".[build,tflite,npu,dev]"
	touch $@ .venv/.demo
