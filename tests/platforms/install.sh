#!/usr/bin/env bash
# Installs Finback in each of the ways that a user would, and runs it outside the checkout.
# It compiles twice. The git install takes the last commit.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=${1:-$root/build/install}
rm -rf "$work/dist" "$work/env"
mkdir -p "$work" && cd "$work"

python3 -m venv tools && tools/bin/pip install --quiet --upgrade build pip
python3 -m venv --without-pip env
pip() { tools/bin/pip --quiet --python env/bin/python "$@"; }

echo "== The wheel, built from the sdist"
tools/bin/python -m build --outdir dist "$root" >build.log
wheel=$(echo dist/*.whl)
pip install --no-compile "$wheel"
env/bin/finback --version
env/bin/python "$root/tests/platforms/smoke.py"

echo "== pip install git+file://"
pip uninstall --yes finback
pip install "git+file://$root"
env/bin/python "$root/tests/platforms/smoke.py" run
