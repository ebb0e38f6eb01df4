#!/bin/sh
# Builds the C library with CMake alone, installs it, and holds the example to Python's numbers. It is built against
# the prefix twice: through the CMake package, and through pkg-config. Further arguments go to CMake.
#
#   PYTHON=python [CC=...] [RUN=emulator] [EXE=.exe] check_installed.sh FOLDER [-D...]
set -eu
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1" && folder=$(cd "$1" && pwd) && shift
prefix=$folder/prefix

cmake -S "$here/../.." -B "$folder/library" -G Ninja --log-level=WARNING -DCMAKE_INSTALL_LIBDIR=lib \
  -DPython_EXECUTABLE="$(command -v "$PYTHON")" -Wno-unused-cli "$@"
cmake --build "$folder/library"
cmake --install "$folder/library" --prefix "$prefix" --strip

cmake -S "$here/installed" -B "$folder/example" -G Ninja --log-level=WARNING -DCMAKE_PREFIX_PATH="$prefix"
cmake --build "$folder/example"
# shellcheck disable=SC2046
"${CC:-cc}" "$here/../../examples/stream_wav.c" -o "$folder/stream_wav${EXE:-}" \
  $(PKG_CONFIG_PATH="$prefix/lib/pkgconfig" pkg-config --cflags --libs leanlstm)

"$PYTHON" "$here/voice_detector.py" "$folder"
cd "$folder"
awkward="größe 模型" # no code page but UTF-8 has all its letters
mkdir -p "$awkward" && cp detector.safetensors noise.wav "$awkward"
for program in ./stream_wav example/stream_wav; do
  LD_LIBRARY_PATH=$prefix/lib ${RUN:-} "$program${EXE:-}" "$awkward/detector.safetensors" "$awkward/noise.wav" > found.txt
  "$PYTHON" -c 'import numpy as n; n.testing.assert_allclose(n.loadtxt("found.txt")[:, 1], n.loadtxt("chances.txt"), atol=5e-3)'
done
echo "The example runs against $prefix."
