# Needs Linux, a C compiler, make and Python 3.11 or later; every other tool goes into .venv.
# With CUDA's nvcc on the PATH, the GPU code is built too. docs/testing.md has the details.

BUILD ?= build
VENV ?= .venv
PYTHON ?= python3
JOBS ?= $(shell nproc)
INSTALLER ?= $(tools)/python -m pip

tools := $(abspath $(VENV))/bin
python = $(if $(wildcard $(tools)/python),$(tools)/python,$(PYTHON))
configure = $(tools)/cmake -S . -B $(BUILD) -G Ninja -DCMAKE_MAKE_PROGRAM=$(tools)/ninja \
  -DCOVEY_BUILD_TESTS=ON -DCOVEY_SKIP_IMAGES='$(SKIP_IMAGES)' $(CMAKE_ARGS)
for_development = -DCOVEY_WERROR=ON -DCOVEY_BUILD_PYTHON=ON -DPython_EXECUTABLE=$(tools)/python
compile = $(tools)/cmake --build $(BUILD) --parallel $(JOBS)
ctest = $(tools)/ctest --test-dir $(BUILD) --output-on-failure --no-tests=error --parallel $(JOBS)
pytest = COVEY_BUILD_DIR=$(abspath $(BUILD)) PYTHONPATH=$(abspath $(BUILD))/python \
  $(tools)/python -m pytest -q
c_sources = $(shell find include src python tests examples bench -regex '.*\.\(c\|h\|cpp\|cu\|cuh\)')

.PHONY: demo test test-aarch64 test-cpu test-newest-torch test-gpu test-gpu-soak test-gpu-sanitizers
.PHONY: test-wheel build lint format bench-build bench clean
.PHONY: check test-sanitizers racecheck-build
.NOTPARALLEL:

demo: $(VENV)/build.installed
	$(configure)
	$(compile) --target demo
	$(BUILD)/examples/demo

# One folder's tests, in a build of its own that has few GPU kernels.
OP ?= gemm
TARGETS ?= sm_90a
DTYPES ?= bf16
check: override BUILD := $(BUILD)-check
check: $(VENV)/dev.installed
	@test -d tests/c/$(OP) -a "$(OP)" != support || \
	  { echo 'OP must be one of: $(filter-out support,$(notdir $(wildcard tests/c/*)))'; exit 2; }
	$(configure) $(for_development) -DCOVEY_GPU_TARGETS='$(TARGETS)' -DCOVEY_GPU_DTYPES='$(DTYPES)'
	$(compile) --target tests_$(OP) covey_python_package
	$(ctest) --label-regex '^$(OP)$$' --exclude-regex '_cuda$$'
	$(if $(wildcard tests/python/$(OP)),$(pytest) -n $(JOBS) -m 'not gpu' tests/python/$(OP))

test: lint
	$(ctest)
	AFTER_CTEST=1 tests/run_on_cpu.sh $(BUILD) $(tools)/python -n $(JOBS) --dist loadfile
	$(pytest) tests/python -m gpu
	$(pytest) -n $(JOBS) --dist loadfile --ignore tests/python

# The CPU back end and its C tests, cross-compiled and run under QEMU. QEMU 7.2 aborts when a
# forked child of a threaded program starts a thread, as one does in cpu_threads.
test-aarch64: override BUILD := $(BUILD)-aarch64
test-aarch64: $(VENV)/build.installed
	$(configure) --toolchain cmake/aarch64.cmake -DCOVEY_CUDA=OFF -DCOVEY_WERROR=ON
	$(compile)
	$(ctest) --exclude-regex 'cpu_threads$(if $(SKIP),|$(SKIP))'

# The C tests and a short run of the fuzzer, with clang's sanitizers and the kernels of `build`.
test-sanitizers: build
	tests/run_sanitizers.sh $(BUILD) $(tools) $(JOBS)

# The same built extension under the newest torch and transformers, in a virtual environment of
# its own. `test` has the oldest supported transformers.
NEWEST_TORCH ?= torch==2.16.0
NEWEST_TRANSFORMERS ?= transformers==5.27.1
test-newest-torch: build
	PYTHON=$(PYTHON) tests/python/run_with_torch.sh $(BUILD) $(VENV)/newest-torch \
	  '$(NEWEST_TORCH)' '$(NEWEST_TRANSFORMERS)'

# A wheel from the source archive. The system's CUDA is hidden, so that the pinned nvcc builds it.
# If there is a `build`, that nvcc compiles one image for Hopper and one for all GPUs, and the rest
# are reused.
test-wheel: $(VENV)/dev.installed
	rm -rf dist $(BUILD)/wheel-kernels && mkdir -p $(BUILD)/wheel-kernels
	$(if $(wildcard $(BUILD)/kernels),$(MAKE) build && \
	  cp $(BUILD)/kernels/*.fatbin $(BUILD)/wheel-kernels)
	rm -f $(BUILD)/wheel-kernels/moe_gated_bf16.fatbin $(BUILD)/wheel-kernels/moe_steps_bf16.fatbin
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(tools)/python -m build \
	  -Ccmake.define.COVEY_FATBINS=$(abspath $(BUILD))/wheel-kernels \
	  -Ccmake.define.COVEY_SKIP_IMAGES='$(SKIP_IMAGES)' \
	  -Ccmake.define.CMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON
	$(tools)/python -m pytest -q tests/install/check_wheel.py

# The next five use a built tree as it is: no CMake, and .venv only if it is there.
test-cpu:
	tests/run_on_cpu.sh $(BUILD) $(python) $(ARGS)

on_gpu = $(python) tests/gpu/$(1).py $(BUILD) --jobs $(JOBS) $(if $(LOGS),--logs $(LOGS)) $(ARGS)
MODES ?= native
test-gpu:
	$(call on_gpu,suite) --modes $(MODES)

test-gpu-soak:
	$(call on_gpu,soak)

test-gpu-sanitizers:
	$(call on_gpu,sanitizers)

bench:
	PYTHONPATH=$(BUILD)/python $(python) -m bench $(ARGS)

build: $(VENV)/dev.installed
	$(configure) $(for_development)
	$(compile)

racecheck-build: build
	$(compile) --target racecheck_programs

bench-build: $(VENV)/dev.installed $(VENV)/bench.installed
	$(configure) $(for_development) -DCOVEY_BUILD_BENCH=ON
	$(compile)

lint: build $(VENV)/bench.installed
	$(tools)/clang-format --dry-run --Werror $(c_sources)
	$(tools)/ruff check
	$(tools)/ruff format --check
	$(tools)/mypy
	tests/run_clang_tidy.sh $(BUILD) $(tools) $(JOBS)

format: $(VENV)/dev.installed
	$(tools)/clang-format -i $(c_sources)
	$(tools)/ruff format

clean:
	rm -rf $(BUILD) $(BUILD)-check $(BUILD)-aarch64 $(BUILD)-sanitizers

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	  "covey needs Python 3.11 or later: name one with PYTHON=...")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/%.installed: requirements/%.txt | $(VENV)/pyvenv.cfg
	VIRTUAL_ENV=$(VENV) $(INSTALLER) install --quiet --disable-pip-version-check $(pip_flags) -r $<
	touch $@

$(VENV)/dev.installed: $(VENV)/build.installed
$(VENV)/bench.installed: pip_flags = --no-deps
