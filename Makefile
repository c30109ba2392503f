# `make demo` and `make test` each set up all that they need in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH ?= torch==2.13.0

.PHONY: demo test lint test-integration test-matrix clean

demo: $(VENV)/.installed-report
	$(BIN)/rankwise demo --slow-rank 1 --log-dir demo-logs
	@echo
	@$(BIN)/rankwise report demo-logs --html demo-logs/report.html > demo-logs/report.txt
	@sed -n '1p;$$p' demo-logs/report.txt

test: lint
	$(BIN)/pytest

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A torch that the interpreter already has, as in a vendor's container, is kept. Its packages are linked by a
# .pth file, since --system-site-packages would miss those of an interpreter that is itself in an environment.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	if $(PYTHON) -c 'import importlib.util as u, sys; sys.exit(u.find_spec("torch") is None)'; then \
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
