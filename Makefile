# `make demo` and `make test` each set up all that they need in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH ?= torch==2.13.0
EXTRAS ?= dev
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.14
NEWEST_TORCH := $(shell sed -n "s/^torch==//p" requirements-newest.txt)
CUDA_TORCH ?= $(NEWEST_TORCH)
WORKERS ?= 2
# Beside other tests, these jobs would rightly be found to be short of cores.
NEEDS_FREE_CORES := tests/comm/session/test_findings.py

# The tests start hundreds of processes, and each would otherwise compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint pytest pytest-cuda test-slow test-cuda test-newest test-faults test-integration test-matrix clean

demo: $(VENV)/.installed-report
	$(BIN)/rankwise demo --slow-rank 1 --log-dir demo-logs
	@echo
	@$(BIN)/rankwise report demo-logs --html demo-logs/report.html > demo-logs/report.txt
	@sed -n '1p;$$p' demo-logs/report.txt

test: lint
	$(MAKE) pytest PYTEST_FLAGS='-m "not (slow or integration or cuda)" --ignore=$(NEEDS_FREE_CORES) $(PYTEST_FLAGS)'

test-slow:
	$(MAKE) pytest PYTEST_FLAGS='-m slow $(PYTEST_FLAGS)'
	$(BIN)/pytest $(NEEDS_FREE_CORES)

pytest: $(VENV)/.installed-$(EXTRAS)
	$(BIN)/pytest -n $(WORKERS) --dist loadfile $(PYTEST_FLAGS)

# An interpreter whose torch sees a GPU keeps it, unless CUDA_TORCH names a version.
test-cuda:
	if [ '$(origin CUDA_TORCH)' = file ] && $(PYTHON) -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null; then \
		$(MAKE) pytest-cuda VENV=$(VENV)-cuda; \
	else \
		$(MAKE) pytest-cuda VENV=$(VENV)-torch$(CUDA_TORCH) TORCH=torch==$(CUDA_TORCH); \
	fi

pytest-cuda: $(VENV)/.installed-test,fake-cuda
	PYTHONPATH=tests $(BIN)/python -m support.fake_cuda $(BIN)/pytest -m cuda tests/cuda $(PYTEST_FLAGS)

test-newest:
	$(MAKE) pytest VENV=$(VENV)-torch$(NEWEST_TORCH) TORCH=torch==$(NEWEST_TORCH) EXTRAS=test,fake-cuda \
		PYTEST_FLAGS='tests/comm tests/logging/storage/test_flight_recorder.py --ignore=$(NEEDS_FREE_CORES)'

test-faults: $(VENV)/.installed-dev
	RANKWISE_THOROUGH=1 $(BIN)/pytest tests/faults

test-integration:
	$(MAKE) pytest VENV=$(VENV)-integration EXTRAS=dev,integration WORKERS=0 PYTEST_FLAGS='-m integration'

test-matrix: export WORKERS = 0
test-matrix:
	$(MAKE) pytest
	$(MAKE) pytest VENV=$(VENV)-oldest PYTHON=$(OLDEST_PYTHON) TORCH=torch==2.8.0 EXTRAS=dev,ipex
	$(MAKE) pytest VENV=$(VENV)-newest PYTHON=$(NEWEST_PYTHON) TORCH=torch==$(NEWEST_TORCH)

lint: $(VENV)/.installed-$(EXTRAS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A torch that the interpreter already has, as in a vendor's container, is kept unless TORCH is given. Its
# packages are linked by a .pth file, since --system-site-packages misses those of an active environment.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	if [ '$(origin TORCH)' = file ] && $(PYTHON) -c 'import importlib.util as u, sys; sys.exit(u.find_spec("torch") is None)'; then \
		$(PYTHON) -c 'import sys; [print(f"import site; site.addsitedir({p!r})") for p in sys.path if p.endswith("-packages")]' \
			> "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/vendor-torch.pth"; \
	else \
		$(BIN)/python -m pip install --quiet '$(TORCH)'; \
	fi
	@touch $@

$(VENV)/.installed-%: $(VENV)/.torch pyproject.toml
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@

clean:
	rm -rf $(VENV) $(VENV)-* demo-logs build dist *.egg-info
