PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder
NEWEST_RUN = $$(ls -dt lightning_logs/version_* | head -n 1)

.PHONY: run test test-slow test-all lint

run: .venv/installed
	$(BIN)/ppm fit --config configs/demo.yaml
	$(BIN)/ppm test --ckpt_path $(NEWEST_RUN)
	$(BIN)/ppm predict --ckpt_path $(NEWEST_RUN) --deadline 14
	$(BIN)/ppm predict --ckpt_path $(NEWEST_RUN) --deadline 14 --output $(NEWEST_RUN)/worklist.html >/dev/null
	@echo "Open the demo's worklist in a browser: $(NEWEST_RUN)/worklist.html"

test: .venv/installed-dev
	$(PYTEST) -m "not slow"

test-slow: .venv/installed-dev
	$(PYTEST) -m slow

test-all: test test-slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
