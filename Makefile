# The first Python that is new enough. macOS's own python3 is 3.9.
NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
PYTHON ?= $(shell for name in python3 python3.14 python3.13 python3.12 python3.11; do $$name $(NEW_ENOUGH) && echo $$name && exit; done; echo python3)
TOO_OLD = niels-gpt needs Python 3.11 or newer, which $(PYTHON) is not. Install one, or name it: make PYTHON=/path/to/python
WORKERS ?= 2
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test stress guides lint docs sums

install: $(INSTALLED)

# torch goes first and by its version, so that no other package picks a build for it.
$(INSTALLED): pyproject.toml constraints.txt
	@$(BIN)/python $(NEW_ENOUGH) || $(PYTHON) $(NEW_ENOUGH) || { echo "$(TOO_OLD)" >&2; exit 2; }
	@$(BIN)/python $(NEW_ENOUGH) || $(PYTHON) -m venv --clear .venv || { rm -rf .venv; exit 2; }
	$(BIN)/python -m pip install --quiet "$$(grep '^torch==' constraints.txt)"
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps lm-eval
	touch $@

demo: install
	$(BIN)/niels-gpt fit
	$(BIN)/niels-gpt export --run-dir runs/quickstart
	$(BIN)/python bundle/inference.py --prompt "Who are you?"

# A test uses one thread. A file's tests stay together, since they share trained models.
# The package is compiled first, since the tests start many processes, which may not be allowed to cache bytecode.
test: install
	$(BIN)/python -m compileall -q niels_gpt
	$(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder -m "not stress and not guides" $(ARGS)

stress: install
	$(BIN)/python -m pytest -m stress $(ARGS)

guides: install
	$(BIN)/python -m pytest --numprocesses $(WORKERS) -m guides $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python docs/generate.py

# Covers the files that are copied into bundles.
sums:
	shasum -a 256 $(sort $(wildcard bundle_template/*.* niels_gpt/runtime/*.py)) > SHA256SUMS
