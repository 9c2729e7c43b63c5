#!/usr/bin/env bash
# Install the last commit into a new environment outside the checkout, and use it there as a user would.
#
#   scripts/check_install.sh wheel    from a wheel built from the source archive
#   scripts/check_install.sh git      from git+file://, and run with no compiler on the PATH
#   scripts/check_install.sh lowest   the lowest versions that setup.cfg allows, and the tests. Downloads a CUDA torch
#
# Further arguments go to the first `prelowd run quick`, or for `lowest` to pytest. PYTHON chooses the interpreter.
set -euo pipefail
how=${1:?give wheel, git or lowest}
shift
repository=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$repository" source
"${PYTHON:-python3}" -m venv env
bin=$work/env/bin
install() { "$bin/python" -m pip install --quiet --no-compile --constraint source/constraints.txt "$@"; }

path=$bin:$PATH
case $how in
    wheel)
        install build
        "$bin/python" -m build --outdir dist source >build.log 2>&1 || { cat build.log; exit 1; }
        package=$(echo dist/*.whl)[%s]
        ;;
    git)
        # pip 23 refuses a named URL that has no host.
        package="prelowd-hpc[%s] @ git+file://localhost$repository" path=$bin
        ;;
    lowest)
        sed -En 's/^ +([A-Za-z0-9_-]+)>=([0-9.]+)[^;]*/\1==\2/p' source/setup.cfg >source/constraints.txt
        install --editable './source[files,mpi,tensorboard]' hypothesis netCDF4 py-pde neuraloperator pytest pytest-xdist the-well
        cd source && PATH=$path "$bin/pytest" "$@"
        exit
        ;;
    *) echo "give wheel, git or lowest, not $how" >&2 && exit 2 ;;
esac

prelowd() { PATH=$path "$bin/prelowd" "$@"; }
install "${package/'[%s]'/}"
prelowd run quick "$@"
prelowd report runs/quick --compare-paper
prelowd plan paper --site gpu
prelowd plan paper-cell  # its file lies in results/

install "${package/'%s'/mpi}"
prelowd generate quick --out ranks --ranks 2
grep --quiet '"ranks": 2' ranks/data/*/manifest.json
for shard in ranks/data/*/*.h5; do cmp "$shard" "runs/quick/${shard#ranks/}"; done
prelowd run quick --out ranks --only pde=diffusion --only config=C0
echo "The installation from $how works."
