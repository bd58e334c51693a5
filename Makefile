PYTHON ?= python3
BIN := .venv/bin
SETUP := pyproject.toml setup.py clipdiet/runtime/_native.c $(wildcard native/*.[ch])

.PHONY: demo test lint fuzz board rknn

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
	$(BIN)/pytest tests/native tests/kits -k fuzzed --fuzz-rounds 200000

# Rockchip's compiler, which needs older packages than ours. It borrows our torch, to save gigabytes.
RKNN := .venv/rknn
rknn: .venv/.test
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(RKNN)
	$(BIN)/uv pip install --quiet --python $(RKNN) --no-deps "rknn-toolkit2==2.5.*"
	$(BIN)/uv pip install --quiet --python $(RKNN) "numpy<2" "onnx<1.19" "protobuf<=4.25.4" "setuptools<80" \
	    fast-histogram onnxruntime opencv-python-headless psutil ruamel.yaml scipy tqdm
	realpath .venv/lib/*/site-packages > "$$(echo $(RKNN)/lib/*/site-packages)/torch.pth"

# The aarch64 wheel and all that it needs, for a board with no compiler and no network.
BOARD_PYTHON ?= 3.11
board: | $(BIN)/pip
	CLIPDIET_REQUIRE_KERNEL=1 _PYTHON_HOST_PLATFORM=manylinux_2_17_aarch64 \
	CC=aarch64-linux-gnu-gcc LDSHARED="aarch64-linux-gnu-gcc -shared" \
	    $(BIN)/pip wheel --no-deps --wheel-dir dist/board .
	$(BIN)/pip download --dest dist/board --only-binary :all: --python-version $(BOARD_PYTHON) \
	    $(foreach glibc,17 24 26 27 28,--platform manylinux_2_$(glibc)_aarch64) \
	    --platform manylinux2014_aarch64 dist/board/clipdiet-*_aarch64.whl

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.demo: $(SETUP) | $(BIN)/pip
	$(BIN)/pip install -e ".[build]"
	touch $@

.venv/.test: $(SETUP) | $(BIN)/pip
	$(BIN)/pip install -e ".[build,tflite,npu,photos,video,dev]"
	touch $@ .venv/.demo
