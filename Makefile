# Each target works alone on a fresh clone: it makes its environment and installs into it.

PYTHON ?= python3
MAIN := .venv
# A second environment holds transformer-lens 2, which still has HookedTransformer.
CLASSIC := .venv-classic

PYTEST := -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder

# Packages are installed uncompiled, so each new process would otherwise compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench browser manual lowest

demo: $(MAIN)/.installed
	@$(MAIN)/bin/python examples/demo.py

test: $(MAIN)/.installed-dev $(CLASSIC)/.installed browser
	OMP_NUM_THREADS=1 $(MAIN)/bin/python $(PYTEST)
	OMP_NUM_THREADS=1 $(CLASSIC)/bin/python $(PYTEST) tests/classic/*.py tests/files \
		tests/released/test_formats.py tests/anatomy/test_odd_models.py

lint: $(MAIN)/.installed-dev
	$(MAIN)/bin/ruff check .
	$(MAIN)/bin/ruff format --check .
	$(MAIN)/bin/mypy
	$(MAIN)/bin/lint-imports

bench: $(MAIN)/.installed-dev $(CLASSIC)/.installed
	$(CLASSIC)/bin/python -m benchmarks toy short long patches gradients
	$(MAIN)/bin/python -m benchmarks

# Not part of the tests: this torch is a download of several gigabytes.
lowest: .venv-lowest/.installed
	.venv-lowest/bin/python tests/main_job.py

manual: $(MAIN)/.installed-dev
	$(MAIN)/bin/python tests/manual.py README.md docs/*.md

browser: $(MAIN)/.installed-dev
	@$(MAIN)/bin/python tests/browser.py

# $(1) is the environment, $(2) its constraints, and $(3) the project with its extras. Torch goes
# first, so that nothing else chooses its build.
define install
	test -x $(1)/bin/pip || $(PYTHON) -m venv $(1)
	$(1)/bin/pip install -q --no-compile -c $(2) torch
	$(1)/bin/pip install -q --no-compile -c $(2) -e "$(3)"
	@touch $@
endef

$(MAIN)/.installed: pyproject.toml constraints.txt
	$(call install,$(MAIN),constraints.txt,.)

$(MAIN)/.installed-dev: pyproject.toml constraints.txt
	$(call install,$(MAIN),constraints.txt,.[dev])
	@touch $(MAIN)/.installed

$(CLASSIC)/.installed: pyproject.toml constraints-classic.txt
	$(call install,$(CLASSIC),constraints-classic.txt,.[test])

.venv-lowest/.installed: pyproject.toml constraints-lowest.txt
	$(call install,.venv-lowest,constraints-lowest.txt,.[cluster])
