#!/bin/sh
# Build the sdist and from it the wheel, install that with no extras, and use it outside the checkout.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$1" -m build --outdir "$work" . > "$work/log" 2>&1 || { cat "$work/log"; exit 1; }
"$1" -m venv "$work/venv"
cd "$work"
venv/bin/python -m pip install -q --no-compile ./*.whl

mkdir texts
printf one > texts/a.txt
printf three > texts/b.txt
printf 'def length(path):\n    return {"length": len(open(path).read())}\n' > job.py
NUM_NODES=2 NODE_RANK=0 venv/bin/featcache build job.py:length --inputs texts --out cache
NUM_NODES=2 NODE_RANK=1 venv/bin/featcache build job.py:length --inputs texts --out cache
venv/bin/featcache index cache
venv/bin/featcache build nuplan --help > /dev/null
venv/bin/python -c '
import importlib.resources
import featcache as fc
assert list(fc.open("cache")) == [{"length": 3}, {"length": 5}]
assert (importlib.resources.files("featcache") / "py.typed").is_file()
print("The wheel works.")'
