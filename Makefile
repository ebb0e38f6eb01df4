# Needs Python 3.11 or newer and a C++ compiler. Everything else goes into .venv, as each target needs it.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check install --quiet
NATIVE := $(shell find native tests examples benchmarks -type f \( -name '*.cpp' -o -name '*.h' -o -name '*.c' \))
BUILT := $(VENV)/leanlstm.built

.PHONY: demo test lint sanitize sanitize-quick installed emulate windows windows-tools macos wasm browser bench build clean
.NOTPARALLEL: # two pips must not write to one environment at once

demo: $(BUILT)
	$(BIN)/leanlstm demo

# A process for each core, so their libraries get one thread each.
test: $(BUILT) $(VENV)/test.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(BUILT) $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

# $(call sweep,NAME,OPTIONS) builds tests/native as build/sweep-NAME/sweep.
sweep = $(BIN)/cmake -S tests/native -B build/sweep-$(1) -G Ninja -DCMAKE_MAKE_PROGRAM="$(abspath $(BIN))/ninja" \
	-DPython_EXECUTABLE="$(abspath $(BIN))/python" -Wno-unused-cli --log-level=WARNING $(2) && $(BIN)/cmake --build build/sweep-$(1)
# Unoptimised, since unrolled tiles with a check on every load take minutes to compile.
sanitized = -DCMAKE_CXX_FLAGS="-O0 -g1 -fsanitize=$(1) -fno-sanitize-recover=all"
FOR_ARM := -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
QEMU_ARM := qemu-aarch64 -L /usr/aarch64-linux-gnu

sanitize: ROUNDS := 200
sanitize: KERNELS :=
sanitize-quick: ROUNDS := 24
sanitize-quick: KERNELS := avx2;neondot
sanitize sanitize-quick: $(VENV)/demo.installed
	$(call sweep,address,$(call sanitized,address -fsanitize=undefined) -DLEANLSTM_KERNELS="$(KERNELS)")
	build/sweep-address/sweep $(ROUNDS)
	$(call sweep,thread,$(call sanitized,thread) -DLEANLSTM_KERNELS=portable)
	TSAN_OPTIONS=halt_on_error=1 build/sweep-thread/sweep $(ROUNDS)

# The C library as CMake alone builds and installs it, shared and static.
check_installed = PATH="$(abspath $(BIN)):$$PATH" PYTHON=python tests/c_library/check_installed.sh
installed: $(BUILT)
	$(check_installed) build/installed -DBUILD_SHARED_LIBS=ON
	rm -r build/installed/prefix build/installed/example
	$(check_installed) build/installed -DBUILD_SHARED_LIBS=OFF

# On x86-64 Linux, with Debian's qemu-user and g++-aarch64-linux-gnu. Each run names the kernels that must be chosen.
emulate: ROUNDS := 100
emulate: $(BUILT)
	CC=aarch64-linux-gnu-gcc RUN="$(QEMU_ARM)" $(check_installed) build/installed-arm $(FOR_ARM)
	$(call sweep,arm,-DCMAKE_BUILD_TYPE=Release $(FOR_ARM) -DLEANLSTM_KERNELS="neon;neondot")
	$(QEMU_ARM) -cpu neoverse-n1 build/sweep-arm/sweep $(ROUNDS) neondot
	$(QEMU_ARM) -cpu cortex-a53 build/sweep-arm/sweep $(ROUNDS) neon
	$(call sweep,x86,-DCMAKE_BUILD_TYPE=Release -DLEANLSTM_KERNELS="avx2;avx512bw;avx512")
	SWEEP_EMULATED_AVX2=1 qemu-x86_64 -cpu Haswell,check=off build/sweep-x86/sweep $(ROUNDS) avx2
	qemu-x86_64 -cpu Nehalem build/sweep-x86/sweep $(ROUNDS) portable

# On x86-64 Linux: both DLLs, the C example and the sweep, built with MinGW and run under Wine.
windows: ROUNDS := 100
windows: windows-tools $(BUILT) $(VENV)/windows.installed
	PATH="$(abspath $(BIN)):$$PATH" PYTHON=python tests/platforms/check_windows.sh build/windows $(ROUNDS)

# $(call need,PROGRAM,PACKAGE)
need = $(if $(shell command -v $(1)),,$(error $(1) is missing: install Debian's package $(2)))
windows-tools:
	$(call need,x86_64-w64-mingw32-g++-posix,g++-mingw-w64-x86-64-posix)
	$(call need,wine,wine)
	$(call need,pkg-config,pkgconf)

# Compiles and links both libraries for macOS on Arm. Nothing runs them.
macos: export ZIG_GLOBAL_CACHE_DIR := $(CURDIR)/build/macos/zig
macos: export PATH := $(abspath $(BIN)):$(PATH)
macos: $(VENV)/macos.installed
	$(BIN)/cmake -S . -B build/macos -G Ninja --log-level=WARNING --toolchain "$(CURDIR)/tests/platforms/zig.cmake" \
		-DPython_EXECUTABLE="$(abspath $(BIN))/python"
	$(BIN)/cmake --build build/macos

# The npm package, as build/leanlstm-VERSION.tgz, and its tests in Node.
EMSCRIPTEN := build/emscripten
wasm browser: export PATH := $(abspath $(BIN)):$(abspath $(EMSCRIPTEN))/bin:$(PATH)
wasm: $(BUILT) $(VENV)/test.installed $(EMSCRIPTEN)/bin/emcc js/node_modules
	emcmake cmake -S js -B build/wasm -G Ninja -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE="$(abspath $(BIN))/python" --log-level=WARNING
	cmake --build build/wasm
	cp LICENSE js/
	npm pack --silent --pack-destination build ./js
	ORT_DISABLE_TELEMETRY=1 python js/test/write_cases.py build/wasm/cases
	cd js && npm test
	js/node_modules/.bin/prettier --check --log-level warn js examples/web benchmarks/js

# The example page and the README's, in the Chromium that is on PATH.
browser: wasm
	node --test js/test/pages.js

$(EMSCRIPTEN)/bin/emcc:
	@command -v micromamba > /dev/null || { echo "make wasm installs Emscripten with micromamba, so install that first"; exit 1; }
	micromamba create --yes --quiet --prefix "$(abspath $(EMSCRIPTEN))" --override-channels --channel conda-forge emscripten=4.0.9 'nodejs>=22'

js/node_modules: js/package-lock.json | $(EMSCRIPTEN)/bin/emcc
	cd js && npm ci --silent --no-audit --no-fund
	@touch $@

bench: $(BUILT) $(VENV)/benchmarks.installed
	$(BIN)/python benchmarks/shapes.py

build: $(BUILT)

clean:
	rm -rf $(VENV) build dist js/node_modules js/src/wasm.js

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "leanlstm needs Python 3.11 or newer: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/%.installed: requirements/%.txt requirements/demo.txt | $(BIN)/python
	$(PIP) -r $<
	@touch $@

# An editable install, so only a change to the native code needs a new build. Folders are listed to notice deletions.
$(BUILT): $(VENV)/demo.installed pyproject.toml CMakeLists.txt $(shell find native)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) --no-build-isolation --no-deps --config-settings build-dir=build/editable \
		--config-settings cmake.define.LEANLSTM_TEST_KERNELS=ON --editable .
	@touch $@
