PYTHON ?= python3
BIN := .venv/bin

# pip runs only when this part of pyproject.toml differs from the copy kept by the last install.
REQUIREMENTS := sed '/^\[tool\./,$$d' pyproject.toml

define install
	@$(REQUIREMENTS) | cmp -s - .venv/installed-$(1) || { \
		echo 'Installing $(2) into .venv, which takes a few minutes the first time'; \
		{ test -x $(BIN)/pip || $(PYTHON) -m venv .venv; } && \
		$(BIN)/python -m pip install --quiet --editable "$(2)" && \
		$(REQUIREMENTS) | tee .venv/installed-package > .venv/installed-$(1).new && \
		mv .venv/installed-$(1).new .venv/installed-$(1); }
endef

# The trainers, the manual's examples, and the files that spend their time starting processes.
SLOW := tests/integrations tests/rehearsal tests/docs tests/audit/test_split_bug.py tests/index/test_ray.py \
	tests/loading/test_interrupt.py tests/loading/test_ranks.py tests/loading/test_remote.py \
	tests/loading/stream/test_ranks.py tests/towers tests/verification/test_settings.py \
	tests/models/test_rollout_conformance.py

.PHONY: install install-dev demo test test-slow test-versions test-oldest lint docs reference check-install

install:
	$(call install,package,.)

install-dev:
	$(call install,dev,.[dev])

demo: install
	$(BIN)/vlmpack demo

test: install-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(addprefix --ignore=,$(SLOW))

test-slow: install-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(SLOW)

test-versions: install-dev
	$(BIN)/python scripts/other_versions.py transformers

test-oldest:
	$(PYTHON) scripts/other_versions.py oldest .venv-oldest --numprocesses 2 --dist loadfile

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

docs: install-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

reference: install-dev
	$(BIN)/python scripts/reference.py

check-install:
	$(PYTHON) scripts/check_install.py
