#!/bin/bash
# Test the backends on the libraries that `make test` does not reach: oneCCL and Intel MPI, which clash with the
# mpich wheel and so get a second environment, and Debian's Open MPI. Run as root, after `make test`.
# With the argument `ccl`, oneCCL's suite runs instead. With `slow`, the tests that CI has no time for do.
set -euo pipefail
cd "$(dirname "$0")/.."

main=${VENV:-.venv}
second=$main-ccl

site_packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
install() { "$main/bin/python" -m pip --python "$second/bin/python" install --quiet --no-deps "$@"; }

if [[ ! -e $second/.installed ]]; then
    "$main/bin/python" -m venv --clear --without-pip "$second"
    # The order matters: the CPU build overwrites the GPU build's library, and so spares its 1.5 GB of runtimes.
    install oneccl==2022.1.2
    install oneccl-cpu==2022.1.2 impi-rt==2021.18.1
    # Python packages come from the first environment. Its MPI does not, since mpi4py looks in sys.prefix.
    echo "import site; site.addsitedir('$(site_packages "$main")')" >"$(site_packages "$second")/main.pth"
    touch "$second/.installed"
fi

# A library that does not load would make its tests skip, and the run pass.
run() {
    local python=$1/bin/python backend=$2 library=$3
    shift 3
    "$python" - "$backend" "$library" <<'PYTHON'
import sys
from rankwise.comm.backends._installed import availability

found = next(found for found in availability() if found.name == sys.argv[1])
print(f"== {found.name}: {found.reason}")
sys.exit(not (found.available and sys.argv[2] in found.reason))
PYTHON
    RANKWISE_THOROUGH=1 "$python" -m pytest -q tests/comm/backends tests/cli/test_bench.py "$@"
}

slow='demo or above_2_gib or starts_its_ranks or dtensor'
core='every_function or one_process or absent or ends_a_job or restarts or fails_alone or ctrl_c or is_not_mpis'

case ${1:-} in
ccl)
    run "$second" ccl oneCCL -k "ccl and not demo"
    ;;
slow)
    run "$second" ccl oneCCL -k "ccl and demo"
    MPI4PY_LIBMPI=libmpi.so.40 run "$main" mpi "Open MPI" -k "mpi and (above_2_gib or starts_its_ranks)"
    run "$main" mpi MPICH -k "not ccl and ($slow)"
    ;;
*)
    run "$second" ccl oneCCL -k "ccl and (restarts or 64_mib or new_size)"
    "$second/bin/python" -m pytest -q tests/comm/backends/test_one_result.py -k ccl
    "$second/bin/python" -m pytest -q tests/analyzer/test_every_backend.py tests/faults/test_soak.py -k 'ccl and not simulated'
    run "$second" mpi Intel -k "mpi and ($core or rankwise_run)"
    MPI4PY_LIBMPI=libmpi.so.40 run "$main" mpi "Open MPI" -k "mpi and ($core)"
    run "$main" mpi MPICH -k "not ccl and (rankwise_run or srun)"
    ;;
esac
