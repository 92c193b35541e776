PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROTOS := $(wildcard proto/kvtransfer/rpc/v1/*.proto)
protoc = $(BIN)/python -m grpc_tools.protoc -Iproto \
	--python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1) $(PROTOS)
isolated = @PATH="$$PATH:/usr/sbin:/sbin:$(CURDIR)/build/valkey/bin"; \
	unshare --net --map-root-user ip link set lo up || \
	{ echo "make $@ needs Linux, iproute2, and root or user namespaces"; exit 1; }; \
	unshare --net --mount --map-root-user sh -c 'ip link set lo up && exec "$$@"' sh

export HF_HUB_DISABLE_TELEMETRY = 1

.PHONY: demo setup check proto test \
	test-browser test-chaos test-containers test-deploy test-gpu test-network test-rdma \
	test-sglang test-store test-thorough test-vllm test-vllm-gpu

demo: setup
	$(BIN)/kvtransfer demo

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"kvtransfer needs Python 3.11 or newer; name one with make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev,ucx]'
	touch $@

check: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=services $(BIN)/lint-imports
	@fresh=$$(mktemp -d) && trap 'rm -r $$fresh' EXIT && $(call protoc,$$fresh) && \
		diff -rq -x __init__.py -x __pycache__ $$fresh/kvtransfer/rpc/v1 kvtransfer/rpc/v1 || \
		{ echo "The generated stubs are stale; run make proto."; exit 1; }

# The tests start hundreds of processes, which should not each compile the source again.
test: export PYTHONDONTWRITEBYTECODE =
test: setup
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile

test-browser: setup
	$(BIN)/pip install --quiet --constraint constraints.txt playwright
	@test -n "$$CHROMIUM" || command -v chromium || \
		{ echo "make test-browser needs chromium on PATH, or its path in CHROMIUM"; exit 1; }
	$(BIN)/python -m pytest -m browser tests/router

test-chaos: setup
	$(isolated) $(BIN)/python -m pytest -m chaos

# Mooncake listens on every address, so the servers get a network that holds only loopback.
test-store: setup
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[mooncake,valkey]'
	@$(BIN)/python -c 'import mooncake.store' || \
		{ echo "make $@ needs Mooncake's libraries; on Debian: apt-get install libibverbs1 libcurl4"; exit 1; }
	@PATH="$$PATH:$(CURDIR)/build/valkey/bin"; { command -v valkey-server && command -v etcd; } || \
		micromamba create --yes --quiet --prefix $(CURDIR)/build/valkey -c conda-forge valkey-server etcd || \
		{ echo "make test-store needs valkey-server and etcd, or micromamba to install them"; exit 1; }
	$(isolated) $(BIN)/python -m pytest -m backend tests/store

test-network: setup
	$(isolated) $(BIN)/python -m pytest -m network tests/network

test-containers: setup
	tests/containers/run $(BIN)/python

test-deploy: setup
	tests/deploy/run $(BIN)/python

test-thorough: setup
	$(BIN)/python -m pytest -m 'thorough and not gpu' --numprocesses 2 --timeout 1800

test-sglang: setup
	tests/sglang/run $(BIN)/python

test-vllm: setup
	tests/vllm/run $(BIN)/python

# It runs in the environment that has vLLM for CUDA, and that PYTHON names.
test-vllm-gpu:
	@$(PYTHON) -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null || \
		{ echo "make $@ needs a CUDA device, and a CUDA build of torch in $(PYTHON)"; exit 1; }
	@$(PYTHON) -c 'import vllm, pytest_timeout' || \
		{ echo "make $@ needs vLLM: $(PYTHON) -m pip install vllm '.[ucx]' pytest-timeout"; exit 1; }
	$(PYTHON) -m pytest -m vllm_gpu tests/vllm_gpu

test-rdma: setup
	$(BIN)/python -m tests.rdma.guest tests/transport -k ucx

test-gpu: setup
	@$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and \
		"make test-gpu needs a CUDA device and a CUDA build of torch")'
	$(BIN)/python -m pytest -m gpu

proto: setup
	$(call protoc,.)
