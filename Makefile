PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python .venv --config-settings-package greyreid:editable_mode=strict

# The editable install links files one by one, so it is redone whenever the list of files changes.
FILE_LIST_CHECKSUM := $(shell find kernels core cluster launch -type f -not -name '*.pyc' | sort | cksum | cut -d' ' -f1)
LINK_STAMP := build/linked-$(FILE_LIST_CHECKSUM)

.PHONY: install demo quick test test-long test-hosts lint reference benchmarks

install: $(LINK_STAMP)

demo: install
	$(BIN)/greyreid demo

quick: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow and not hosts"

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder  # keeps conftest.py's order

test-long: install
	$(BIN)/pytest -m long

# As root, on Debian or Ubuntu.
test-hosts: install
	apt-get update -qq
	apt-get install -qq --no-install-recommends iproute2 munge slurm-client slurmctld slurmd
	$(BIN)/pytest -m hosts

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p greyreid.kernels -p greyreid.core -p greyreid.cluster -p greyreid.launch -p benchmarks -p tools

reference: install
	$(BIN)/python -m tools.generate_reference

benchmarks: install
	$(INSTALL) --editable '.[peers]'
	$(INSTALL) --no-deps fastreid==1.4.0  # it pins torch 1.13, so it cannot be in an extra
	$(BIN)/python -m benchmarks

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps trackers  # it requires the OpenCV build that needs a display
	touch $@

$(LINK_STAMP): .venv/installed
	$(INSTALL) --no-deps --reinstall --editable .
	rm -f build/linked-*
	touch $@
