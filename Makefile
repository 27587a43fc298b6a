PYTHON_VERSION := $(shell cat .python-version)
CHECK_VERSION = -c "import sys; sys.exit('%d.%d' % sys.version_info[:2] != '$(PYTHON_VERSION)')" 2> /dev/null
CANDIDATES = $(or $(PYTHON),python$(PYTHON_VERSION) python3 python .venv/bin/python)
# The first candidate of the right version. Only recipes that create an environment expand this.
INTERPRETER = $(or \
	$(shell for python in $(CANDIDATES); do $$python $(CHECK_VERSION) && echo $$python && break; done), \
	$(error edgeseg needs Python $(PYTHON_VERSION), and found none among: $(CANDIDATES). Install it, or pass PYTHON=/path/to/python$(PYTHON_VERSION)))
BIN = .venv/bin

.PHONY: demo test test-all lint

# An existing .venv is kept unless its Python version is wrong.
.venv/installed: .python-version pyproject.toml requirements.txt
	@$(BIN)/python $(CHECK_VERSION) || $(INTERPRETER) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev,dicom-seg]"
	touch $@

demo: .venv/installed
	$(BIN)/python tools/demo.py

PRINT_SITE_PACKAGES = -c "import sysconfig; print(sysconfig.get_path('purelib'))"
LABEL_PYTHON = .venv-label/bin/python

# MONAI Label's versions take precedence over .venv's packages, which avoids a second copy of torch.
# setuptools is installed before .venv's copy is visible: its distutils shim works only from the environment itself.
.venv-label/installed: .venv/installed requirements-label.txt requirements-label-no-deps.txt
	$(BIN)/python -m venv --clear .venv-label
	$(LABEL_PYTHON) -m pip install --quiet setuptools
	$(BIN)/python $(PRINT_SITE_PACKAGES) > "$$($(LABEL_PYTHON) $(PRINT_SITE_PACKAGES))/shared.pth"
	$(LABEL_PYTHON) -m pip install --quiet --no-warn-conflicts --editable . --requirement requirements-label.txt
	$(LABEL_PYTHON) -m pip install --quiet --no-deps --requirement requirements-label-no-deps.txt
	touch $@

# One thread per test process, to avoid oversubscribing the cores.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test: .venv/installed
	$(PYTEST) -m "not slow"

test-all: .venv-label/installed
	$(PYTEST)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
