#!/usr/bin/env bash
# Cross-builds the wheel on x86-64 Linux and runs it in an emulator, on a Python from conda-forge.
#   cross.sh aarch64 [FOLDER]   needs micromamba, g++-aarch64-linux-gnu and qemu-user
#   cross.sh windows [FOLDER]   needs micromamba, g++-mingw-w64-x86-64-posix and wine
# JOBS names the jobs of smoke.py to run. Under qemu, packing the model takes minutes, unless
# FINBACK_HOME names a folder that has the packed copy.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
target=${1:?Give aarch64 or windows}
mkdir -p "${2:-$root/build/cross-$target}" && cd "${2:-$root/build/cross-$target}"
version=$(python3 -c 'import sysconfig; print(sysconfig.get_python_version())')
short=${version/./}

case $target in
aarch64)
    conda=linux-aarch64 uv=aarch64-manylinux_2_28 packages=python/lib/python$version/site-packages
    tag=linux-aarch64 suffix=.cpython-$short-aarch64-linux-gnu.so
    cmake=(CMAKE_SYSTEM_NAME=Linux CMAKE_SYSTEM_PROCESSOR=aarch64
        CMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ "Python_INCLUDE_DIR=$PWD/python/include/python$version")
    # -0 makes this wrapper sys.executable, so that child processes are emulated too.
    python=$PWD/python/bin/emulated
    wrapper="exec qemu-aarch64 -cpu ${CPU:-cortex-a76} -L /usr/aarch64-linux-gnu -0 '$python' '$PWD/python/bin/python$version'"
    ;;
windows)
    conda=win-64 uv=x86_64-pc-windows-msvc packages=python/Lib/site-packages
    tag=win-amd64 suffix=.cp$short-win_amd64.pyd
    cmake=(CMAKE_SYSTEM_NAME=Windows CMAKE_SYSTEM_PROCESSOR=AMD64 CMAKE_MODULE_LINKER_FLAGS=-static
        CMAKE_CXX_COMPILER=x86_64-w64-mingw32-g++-posix "Python_INCLUDE_DIR=$PWD/python/include"
        "Python_LIBRARY=$PWD/python/libs/python$short.lib" "NB_SUFFIX=$suffix")
    python=$PWD/emulated
    wrapper="exec wine '$PWD/python/python.exe'"
    export WINEPREFIX=$PWD/wine WINEDEBUG=-all WINEDLLOVERRIDES='ucrtbase=n,b;mscoree,mshtml='
    export HF_HUB_DISABLE_SYMLINKS=1 # Wine claims to make them, and does not
    export HF_HUB_ETAG_TIMEOUT=300   # a Windows socket refuses very long ones
    wrapper="${SSL_CERT_FILE:+SSL_CERT_FILE='Z:$SSL_CERT_FILE'} $wrapper"
    ;;
*) echo "There is no target $target. Give aarch64 or windows." >&2 && exit 2 ;;
esac

[ -d python ] || CONDA_OVERRIDE_GLIBC=2.28 micromamba create --yes --quiet --no-pyc \
    --prefix "$PWD/python" --platform $conda --channel conda-forge "python=$version"
if [ "$target" = windows ]; then
    rm -rf python/lib # only pip, and Windows would take it for Lib
    # Wheels written in Rust get their random numbers from a library that Wine 8 lacks.
    x86_64-w64-mingw32-gcc-posix -shared -o python/bcryptprimitives.dll -x c - <<'END'
unsigned char SystemFunction036(void*, unsigned long);
int ProcessPrng(void* bytes, unsigned long long size) { return SystemFunction036(bytes, size); }
END
fi
printf '#!/bin/sh\n%s "$@"\n' "$wrapper" >"$python" && chmod +x "$python"
[ -d tools ] || python3 -m venv tools
tools/bin/pip install --quiet uv scikit-build-core nanobind

rm -rf dist
_PYTHON_HOST_PLATFORM=$tag SETUPTOOLS_EXT_SUFFIX=$suffix tools/bin/pip wheel --quiet --no-deps \
    --no-build-isolation --wheel-dir dist --config-settings=build-dir="$PWD/cmake" \
    "${cmake[@]/#/--config-settings=cmake.define.}" "$root"
# Unlike pip, uv also reads the dependencies' markers as the other platform would.
tools/bin/uv pip install --quiet --python tools/bin/python --python-platform $uv --only-binary :all: \
    --compile-bytecode --target "$packages" --reinstall-package finback dist/*.whl

# Under Wine, Python starts only if its streams are pipes or a terminal.
# shellcheck disable=SC2086
: | "$python" "$root/tests/platforms/smoke.py" ${JOBS:-} 2>&1 | cat
