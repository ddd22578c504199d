PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: run test lint docs bench reproduce install

run: install
	$(BIN)/fedbench $(ARGS)

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/check_import_cycles.py

docs: install
	rm -rf build/docs
	mkdir -p build/docs
	cp -R README.md CHANGELOG.md CONTRIBUTING.md LICENSE docs examples build/docs
	$(BIN)/zensical build --strict --clean
	$(BIN)/python scripts/check_site_links.py build/site

bench: install
	PYTHONPATH=scripts $(BIN)/python -m bench $(ARGS)

reproduce: install
	$(BIN)/python scripts/reproduce.py $(ARGS)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml .python-version
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable '.[all]'
	touch $@
