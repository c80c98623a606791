# Each target sets up what it needs on Debian 12 or Ubuntu 24.04: system packages, a virtual environment and the build.
# None needs a GPU.

BUILD ?= build
JOBS ?= $(shell nproc)
VENV := .venv
LOCK := constraints.txt
PYTHON := $(VENV)/bin/python
ORT_HEADERS := $(VENV)/onnxruntime/include
VULKAN := $(abspath $(VENV))/vulkan
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

BUILD_PACKAGES := ca-certificates ccache clang-19 cmake g++ libcli11-dev libfmt-dev libgtest-dev libprotozero-dev liblld-19-dev libpolly-19-dev \
	libvulkan-dev libxxhash-dev libzstd-dev lld-19 llvm-19-dev ninja-build nlohmann-json3-dev python3-dev python3-venv zlib1g-dev
# For AArch64 artifacts, and to test them.
BUILD_PACKAGES += libc6-dev-arm64-cross libstdc++-$(if $(shell grep -s noble /etc/os-release),13,12)-dev-arm64-cross qemu-user
# To test training in several processes.
BUILD_PACKAGES += openmpi-bin
LINT_PACKAGES := clang-format-19 clang-tidy-19

CXX_FILES = $(shell find include src tools ort python tests examples -name '*.[ch]pp' -o -name '*.cuh' -o -name '*.cc' -o -name '*.[ch]')
SYSTEM_NVRTC := $(shell /sbin/ldconfig -p | grep libnvrtc.so)

WITH_WHEEL_NVRTC = LD_LIBRARY_PATH="$$(realpath -m $(VENV)/lib/python*/site-packages/nvidia/cu13/lib)$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}"
FIND_NVRTC = $(if $(SYSTEM_NVRTC),,$(WITH_WHEEL_NVRTC))

# Lavapipe is a Vulkan device in software. A message from the validation layer ends the process, and so fails its test.
# The layer needs a later libstdc++ than the system's. Each shader runs too briefly for lavapipe's optimizer to pay.
WITH_LAVAPIPE = $(if $(wildcard $(VULKAN)/lib/libvulkan_lvp.so),LD_PRELOAD=$(VULKAN)/lib/libstdc++.so.6 \
	GALLIVM_PERF=nopt LP_NATIVE_VECTOR_WIDTH=256 VK_DRIVER_FILES=$(wildcard $(VULKAN)/share/vulkan/icd.d/*.json) \
	VK_ADD_LAYER_PATH=$(VULKAN)/share/vulkan/explicit_layer.d VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation \
	MESA_SHADER_CACHE_DIR=$(abspath $(BUILD))/lavapipe VK_LAYER_SETTINGS_PATH=$(abspath tests/vk_layer_settings.txt))

# Each worker has a core. More threads of PyTorch or NumPy would spin on the others', which makes some tests 7 times slower.
PYTEST = OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(PYTHON) -m pytest --numprocesses $(JOBS) --dist worksteal

export PYTHONPATH := $(abspath $(BUILD))/python

# Asks for root only when a package is missing.
define install_packages
	@if [ "$$(dpkg-query -W -f '$${db:Status-Status}\n' $(1) 2>&1 | sort -u)" != installed ]; then \
		$(SUDO) apt-get update && \
		$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $(1); \
	fi
endef

.PHONY: build demo test test-all test-wheel test-gcc lock ort-headers lavapipe test-address test-threads fuzz docs bench bench-llm lint format configure packages lint-packages browser-packages sanitizer-packages
.NOTPARALLEL:
.SECONDARY:

build: configure
	cmake --build $(BUILD) --parallel $(JOBS)

demo: build $(VENV)/demo.installed
	$(PYTHON) examples/embed_sentences.py

# Without a GPU, CUDA kernels are still compiled, which takes NVRTC. The C++ tests find its wheel by the library path.
test: build $(VENV)/test.installed $(if $(SYSTEM_NVRTC),,$(VENV)/nvrtc.installed)
	$(FIND_NVRTC) ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error
	$(WITH_LAVAPIPE) $(PYTEST) $(ARGS)

# Also the tests that compare with PyTorch, drive a browser or run on lavapipe. PyTorch is a download of a few gigabytes.
test-all: $(VENV)/references.installed browser-packages lavapipe test

# The wheel is packed from the build folder, so nothing is compiled twice. scikit-build-core leaves its own settings
# there, which is why CMake then starts afresh.
WHEEL = $(BUILD)/wheel
test-wheel: build
	rm -rf $(WHEEL)
	CMAKE_ARGS="$(CMAKE_SETTINGS)" $(PYTHON) -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir $(WHEEL) \
		-C build-dir=$(BUILD) . ; status=$$?; $(CONFIGURE) --fresh && exit $$status
	python3 -m venv $(WHEEL)/venv
	env -u PYTHONPATH $(WHEEL)/venv/bin/pip install --quiet "$$(echo $(WHEEL)/*.whl)[cuda,llm,onnx]" onnxruntime
	env -u PYTHONPATH $(WHEEL)/venv/bin/python tests/wheel/check.py

# Clang builds Ferrule, but the Python module is also a project of its own, which takes the system's compiler.
test-gcc: configure
	printf '%s\n' python/native/*.cpp | xargs -n 1 -P $(JOBS) g++ -std=c++20 -fsyntax-only -Iinclude $$($(PYTHON) -c \
		'import nanobind, numpy, sysconfig; print("", nanobind.include_dir(), numpy.get_include(), sysconfig.get_path("include"), sep=" -isystem ")')

# Takes the newest versions that pyproject.toml allows, for every Python from 3.11 on.
GROUPS := build demo test references nvrtc lint lock llama bench
lock: $(VENV)/pip.ready
	$(PYTHON) -m pip install --quiet --group lock
	$(PYTHON) -m uv pip compile pyproject.toml --quiet --upgrade --universal --python-version 3.11 --all-extras \
		$(GROUPS:%=--group %) --no-annotate --custom-compile-command 'make lock' --output-file $(LOCK)

docs: build $(VENV)/test.installed
	$(PYTHON) tests/python/options_page.py
	$(PYTHON) tests/python/ops_stub.py
	$(PYTHON) tests/python/walkthrough_page.py

bench-llm: build $(VENV)/llama.installed $(VENV)/bench.installed
	$(PYTHON) bench/language_models.py $(ARGS)

# For example: make bench ARGS="minilm bert:1x512 --threads 4"
bench: build $(VENV)/bench.installed
	$(PYTHON) bench/run.py $(ARGS)

# Each has a build of its own. Python is not instrumented, so it needs the runtime preloaded, and its leaks are ignored.
SANITIZED = $(MAKE) build BUILD=build-$(1) CMAKE_FLAGS="-DFERRULE_SANITIZE=$(2) $(3)"
ADDRESS_BUILD = $(call SANITIZED,address,address$(comma)undefined$(comma)fuzzer-no-link)
comma := ,

# ASan's own dlopen ignores the run path by which the wheel's NVRTC finds its builtins.
test-address: sanitizer-packages $(VENV)/test.installed
	$(ADDRESS_BUILD)
	$(FIND_NVRTC) ctest --test-dir build-address --parallel $(JOBS) --output-on-failure
	$(WITH_WHEEL_NVRTC) PYTHONPATH=$(abspath build-address)/python ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		LD_PRELOAD="$$(clang-19 -print-file-name=libclang_rt.asan-x86_64.so) $$(clang-19 -print-file-name=libstdc++.so)" \
		$(PYTEST) -m 'not unsanitized' $(ARGS)

test-threads: sanitizer-packages
	$(call SANITIZED,thread,thread,-DFERRULE_BUILD_PYTHON=OFF)
	ctest --test-dir build-thread --tests-regex 'Concurrency|ThreadPool.(Runs|Serves)' --output-on-failure

# For example: make fuzz READER=gguf
READER ?= onnx
fuzz: sanitizer-packages $(VENV)/test.installed build
	$(ADDRESS_BUILD)
	$(PYTHON) tests/fuzz/seeds.py build-address/corpus
	build-address/tests/fuzz_$(READER) -max_total_time=600 -rss_limit_mb=2048 -timeout=60 -max_len=20000 \
		-artifact_prefix=build-address/ build-address/corpus/$(READER)

lint: build lint-packages $(VENV)/lint.installed
	@clang-format-19 --dry-run --Werror $(CXX_FILES)
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/mypy
	@printf '%s\n' $(filter %.cpp,$(CXX_FILES)) | xargs -n 1 -P $(JOBS) clang-tidy-19 -p $(BUILD) --quiet

format: lint-packages $(VENV)/lint.installed
	@clang-format-19 -i $(CXX_FILES)
	$(VENV)/bin/ruff check --select I --fix
	$(VENV)/bin/ruff format

CMAKE_SETTINGS = -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DPython_EXECUTABLE=$(abspath $(PYTHON)) $(CMAKE_FLAGS)
CONFIGURE = cmake -S . -B $(BUILD) -G Ninja --toolchain cmake/clang.cmake --log-level WARNING $(CMAKE_SETTINGS)

configure: packages $(VENV)/build.installed $(if $(shell command -v micromamba),ort-headers)
	$(CONFIGURE)

packages:
	$(call install_packages,$(BUILD_PACKAGES))

sanitizer-packages:
	$(call install_packages,libclang-rt-19-dev)

lint-packages:
	$(call install_packages,$(LINT_PACKAGES))

# Ubuntu has Chromium only as a snap.
browser-packages:
	$(if $(shell grep -x ID=debian /etc/os-release),$(call install_packages,chromium))

# pip reads dependency groups from version 25.1.
$(VENV)/pip.ready: | packages
	test -x $(PYTHON) || python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet 'pip>=25.1,<27'
	@touch $@

$(VENV)/%.installed: pyproject.toml $(LOCK) $(VENV)/pip.ready
	$(PYTHON) -m pip install --quiet --constraint $(LOCK) --group $*
	@touch $@

# Only tests/ort_abi.cpp needs them, to check the plugin's declarations. ONNX Runtime's own wheel has none.
ort-headers: $(ORT_HEADERS)
$(ORT_HEADERS): | $(VENV)/pip.ready
	@command -v micromamba >/dev/null || { \
		echo "error: the check of the ONNX Runtime plugin needs headers from conda-forge, and micromamba is not installed." \
			"Install it, or put the include folder of one of ONNX Runtime's release archives at $@" >&2; exit 1; }
	micromamba create --quiet --yes --no-deps --prefix $(abspath $(@D)) --channel conda-forge 'onnxruntime-cpp=1.24'

# Debian's and Ubuntu's have no cooperative matrices. The layer's manifest must name its library by a whole path.
lavapipe: | $(VENV)/pip.ready
	test -d $(VULKAN) || micromamba create --quiet --yes --prefix $(VULKAN) --channel conda-forge 'mesa-lavapipe=26' \
		'vulkan-validation-layers=1.4'
	sed -i 's|"libVkLayer|"$(VULKAN)/lib/libVkLayer|' $(VULKAN)/share/vulkan/explicit_layer.d/*.json
