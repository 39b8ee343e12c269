# Shortcuts over CMake. BUILD, CMAKE_FLAGS, PYTHON, TOOLS and ARGS can be set on the command line.
BUILD ?= build
PYTHON ?= python3
JOBS ?= $(shell nproc)
# The Python environment of the tests and the manual, which CI shares.
TOOLS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/muster-ci
MAN_PAGES ?= docs/man
MAKEFLAGS += --no-print-directory
compile = cmake --build $(BUILD) --parallel $(JOBS) --target
sphinx = PYTHONPATH=$(abspath $(BUILD))/python $(TOOLS)/bin/sphinx-build --quiet --fail-on-warning \
         --conf-dir docs/site --doctree-dir $(BUILD)/doctrees

.PHONY: all configure demo python-tools test test-gpu docs bench bench-gpu clean

all: configure
	$(compile) all

configure:
	@cmake -S . -B $(BUILD) --log-level=WARNING $(CMAKE_FLAGS)

demo:
	@echo "Building; the log is $(BUILD)/demo.log"
	@mkdir -p $(BUILD)
	@$(MAKE) all >$(BUILD)/demo.log 2>&1 || { cat $(BUILD)/demo.log; exit 1; }
	@examples/demo.sh $(BUILD)

python-tools: $(TOOLS)/requirements.txt
	@cmake --log-level=WARNING -DBENCH_PYTHON=$(TOOLS)/bin/python3 $(BUILD)

$(TOOLS)/requirements.txt: .ci/requirements.txt
	@tests/get-dependencies.sh python3-venv python3-dev g++
	test -x $(TOOLS)/bin/pip || $(PYTHON) -m venv $(TOOLS)
	$(TOOLS)/bin/pip install --quiet --disable-pip-version-check --requirement $<
	@cp $< $@

# Most of the tests' time is spent waiting for deadlines, so several run at once on any machine.
# LeakSanitizer crashes now and then on its guess at where UCX's thread-local data lies.
test: export ASAN_OPTIONS := intercept_tls_get_addr=0:$(ASAN_OPTIONS)
test: export TSAN_OPTIONS := atexit_sleep_ms=0:suppressions="$(CURDIR)/tests/tsan-suppressions":$(TSAN_OPTIONS)
test: export PATH := $(TOOLS)/bin:$(PATH)
test:
	@tests/get-dependencies.sh
	$(MAKE) configure
	@if (cd $(BUILD) && ctest -N --print-labels $(ARGS)) | grep -qxE ' *(interop|python)'; then \
	    $(MAKE) python-tools; fi
	$(compile) all tests
	cd $(BUILD) && ctest --output-on-failure --parallel 4 $(ARGS)
	@tests/print-skips.sh $(BUILD)

test-gpu: configure
	tests/gpu/on-gpu.sh $(BUILD)

# The man pages are committed, so that installing muster needs neither Doxygen nor Sphinx.
docs: all $(TOOLS)/requirements.txt
	@tests/get-dependencies.sh doxygen
	$(sphinx) --fresh-env --builder html . $(BUILD)/site
	cp $(BUILD)/site/README.html $(BUILD)/site/index.html
	$(sphinx) --builder man . $(MAN_PAGES)

bench: all
	$(compile) benchmarks
	$(PYTHON) bench/compare.py --build $(BUILD) $(or $(SUITES),host) $(ARGS)

bench-gpu:
	$(MAKE) bench SUITES="$(or $(SUITES),gpu)"

clean:
	rm -rf $(BUILD)
