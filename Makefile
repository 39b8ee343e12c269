# Shortcuts over CMake. BUILD, CMAKE_FLAGS, PYTHON and ARGS can be set on the command line.
BUILD ?= build
PYTHON ?= python3
JOBS ?= $(shell nproc)
MAKEFLAGS += --no-print-directory
compile = cmake --build $(BUILD) --parallel $(JOBS) --target

.PHONY: all configure demo test test-gpu bench bench-gpu clean

all: configure
	$(compile) all

configure:
	@cmake -S . -B $(BUILD) --log-level=WARNING $(CMAKE_FLAGS)

demo: all
	examples/demo.sh $(BUILD)

# Most of the tests' time is spent waiting for deadlines, so several run at once on any machine.
# LeakSanitizer crashes now and then on its guess at where UCX's thread-local data lies.
test: export ASAN_OPTIONS := intercept_tls_get_addr=0:$(ASAN_OPTIONS)
test: export TSAN_OPTIONS := atexit_sleep_ms=0:suppressions="$(CURDIR)/tests/tsan-suppressions":$(TSAN_OPTIONS)
test:
	@tests/get-dependencies.sh
	$(MAKE) configure
	$(compile) all tests
	cd $(BUILD) && ctest --output-on-failure --parallel 4 $(ARGS)
	@tests/print-skips.sh $(BUILD)

test-gpu: configure
	tests/gpu/on-gpu.sh $(BUILD)

bench: all
	$(compile) benchmarks
	$(PYTHON) bench/compare.py --build $(BUILD) $(or $(SUITES),host) $(ARGS)

bench-gpu:
	$(MAKE) bench SUITES="$(or $(SUITES),gpu)"

clean:
	rm -rf $(BUILD)
