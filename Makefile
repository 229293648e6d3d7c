# Each target works alone on a fresh clone: it makes its environment and installs into it.

PYTHON ?= python3
MAIN := .venv
# A second environment holds transformer-lens 2, which still has HookedTransformer.
CLASSIC := .venv-classic
LOWEST := .venv-lowest
UV := $(MAIN)/bin/uv

# One thread for each process, since several run at once. Other libraries' pytest plugins are
# left out, because loading them takes seconds. The glibc settings keep freed memory for the next
# tensor, where the default hands it back to the system.
TESTING := OMP_NUM_THREADS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
	GLIBC_TUNABLES=glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=1073741824

# Packages are installed uncompiled, so each new process would otherwise compile torch again.
unexport PYTHONDONTWRITEBYTECODE

# Installs, test runs and linters go side by side, so that no core waits on a download or a browser.
# One that fails does not stop the others.
MAKEFLAGS += -j4 -k

.PHONY: demo test test-main test-classic lint bench browser manual lowest

demo: $(MAIN)/.installed
	@$(MAIN)/bin/python examples/demo.py

test: test-main test-classic

test-main: $(MAIN)/.compiled browser
	$(TESTING) $(MAIN)/bin/python -m pytest -q -p xdist -n 2 --dist loadfile --no-loadscope-reorder

# Besides tests/classic, these depend on the versions of pandas, pyarrow and transformers.
test-classic: $(CLASSIC)/.installed
	$(TESTING) $(CLASSIC)/bin/python -m pytest -q tests/classic/*.py tests/inputs/files \
		tests/released/test_formats.py tests/models/anatomy/test_odd_models.py

lint: $(MAIN)/.installed-dev
	$(MAIN)/bin/ruff check .
	$(MAIN)/bin/ruff format --check .
	$(MAIN)/bin/mypy
	$(MAIN)/bin/lint-imports

bench: $(MAIN)/.installed-bench $(CLASSIC)/.installed
	$(CLASSIC)/bin/python -m benchmarks toy short long patches gradients
	$(MAIN)/bin/python -m benchmarks

# Not part of the tests: this torch is a download of several gigabytes.
lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/python tests/support/main_job.py

manual: $(MAIN)/.installed-dev
	$(MAIN)/bin/python tests/support/manual.py README.md docs/*.md
	cd "$$(mktemp -d)" && $(CURDIR)/$(MAIN)/bin/python $(CURDIR)/examples/steer_a_chat_model.py

browser: $(MAIN)/.installed-dev
	@$(MAIN)/bin/python tests/support/browser.py

# pip installs torch, so that its configuration can choose a build, such as one for the CPU.
# uv installs everything else, several times faster.
$(MAIN)/.torch: constraints.txt
	test -x $(MAIN)/bin/pip || $(PYTHON) -m venv $(MAIN)
	$(MAIN)/bin/pip install -q --no-compile --no-deps -c constraints.txt torch uv
	@touch $@

# $(1) is the environment, $(2) its constraints, and $(3) the project with its extras.
define install
	$(UV) pip install -q --python $(1) -c $(2) -e "$(3)"
	@touch $@
endef

$(MAIN)/.installed: pyproject.toml $(MAIN)/.torch
	$(call install,$(MAIN),constraints.txt,.)

$(MAIN)/.installed-dev $(MAIN)/.installed-bench: $(MAIN)/.installed-%: pyproject.toml $(MAIN)/.torch
	$(call install,$(MAIN),constraints.txt,.[$*])

# Importing the tests once compiles the libraries that they use, which each worker would do too.
# If that fails, the real run says why.
$(MAIN)/.compiled: $(MAIN)/.installed-dev
	-@$(TESTING) $(MAIN)/bin/python -m pytest --collect-only > /dev/null
	@touch $@

# Copying torch from the main environment is faster than installing it again.
$(CLASSIC)/.installed: pyproject.toml constraints-classic.txt $(MAIN)/.torch
	$(UV) venv -q --clear --python $(MAIN)/bin/python $(CLASSIC)
	cp -Rp $(MAIN)/lib/python*/site-packages/*torch* $(CLASSIC)/lib/python*/site-packages
	$(call install,$(CLASSIC),constraints-classic.txt,.[test])

$(LOWEST)/.installed: pyproject.toml constraints-lowest.txt $(MAIN)/.torch
	$(UV) venv -q --clear --python $(MAIN)/bin/python $(LOWEST)
	$(call install,$(LOWEST),constraints-lowest.txt,.[cluster])
