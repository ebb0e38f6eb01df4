#!/bin/sh
# Builds both libraries and the sweep with MinGW, and runs them under Wine.
#
#   PYTHON=python check_windows.sh FOLDER ROUNDS [-D...]
set -eu
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1" && folder=$(cd "$1" && pwd) && rounds=$2 && shift 2
dlls=$folder/prefix/bin

# Wine names files in the locale's encoding. It would also fetch .NET and a browser, write menus and wait in a debugger.
export LC_ALL=C.UTF-8 WINEDLLOVERRIDES="mscoree,mshtml,winemenubuilder.exe,winedbg.exe=d"
export WINEPREFIX="$folder/wine" WINEPATH="$dlls;$folder/runtime/onnxruntime/capi" WINEDEBUG=-all
export CC=x86_64-w64-mingw32-gcc-posix ORT_DISABLE_TELEMETRY=1
trap 'wineserver --wait' EXIT

CMAKE_TOOLCHAIN_FILE=$here/mingw.cmake RUN=wine EXE=.exe "$here/../c_library/check_installed.sh" "$folder" \
  -DLEANLSTM_SWEEP=ON "$@"
cd "$folder"

# $1 must export only the names $2, and need only what Windows has.
check_names() {
  x86_64-w64-mingw32-objdump -p "$dlls/$1" > names.txt
  strays=$(sed -n -e 's/.*DLL Name: //p' -e '/Name Pointer\] Table/,/^$/s/.*\] \([^ ]*\)$/\1/p' names.txt |
    grep -vxE "Table|KERNEL32.dll|msvcrt.dll|$2" || true)
  [ -z "$strays" ] || { echo "$1 exports or needs $strays" >&2 && exit 1; }
}
check_names leanlstm.dll 'leanlstm_[a-z_]*'
check_names leanlstm_onnxruntime.dll RegisterCustomOps

wine library/sweep.exe "$rounds" "$("$PYTHON" -c 'from leanlstm import _native; print(_native.active_instruction_set())')"

version=$("$PYTHON" -c 'from importlib.metadata import version; print(version("onnxruntime"))')
[ -d "runtime/onnxruntime-$version.dist-info" ] || "$PYTHON" -m pip --disable-pip-version-check install --quiet \
  --upgrade --target runtime --platform win_amd64 --only-binary :all: --no-deps --no-compile "onnxruntime==$version"
$CC -std=c11 -Wall -Wextra "$here/run_operator.c" -o run_operator.exe
PYTHONPATH=$here/../c_library "$PYTHON" "$here/write_operator.py"
wine run_operator.exe > found.txt
"$PYTHON" -c 'import numpy as n; n.testing.assert_allclose(n.loadtxt("found.txt"), n.loadtxt("chances.txt"), atol=5e-3)'
echo "The operator library runs in ONNX Runtime $version for Windows."
