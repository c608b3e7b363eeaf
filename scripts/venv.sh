# Sourced by the other scripts. `use_venv NAME EXTRAS [REQUIREMENT...]` sets $bin to the executables
# of .venv-NAME. It installs jfloat there on first use, and again if pyproject.toml or the path of
# the checkout changes.

root=$(cd "$(dirname "$0")/.." && pwd)
# Compiling only the modules that are imported halves the installation time.
unset PYTHONDONTWRITEBYTECODE

find_python() {
    for candidate in ${PYTHON:+"$PYTHON"} python3.15 python3 python; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
        [ -z "${PYTHON:-}" ] || break
    done
    echo "error: jfloat needs Python 3.15 or later: install it, or set PYTHON to its path" >&2
    return 1
}

use_venv() {
    venv_name=".venv-$1"
    extras=$2
    shift 2
    venv="$root/$venv_name"
    bin="$venv/bin"
    expected_stamp="$root ${PYTHON:-} $extras $* $(cksum <"$root/pyproject.toml")"
    [ "$(cat "$venv/installed" 2>/dev/null)" != "$expected_stamp" ] || return 0
    python=$(find_python)
    # On standard error, so that the command's own output can be piped.
    echo "Setting up $venv_name" >&2
    "$python" -m venv --clear "$venv" >&2
    "$bin/python" -m pip install --quiet --disable-pip-version-check --no-compile \
        -e "$root[$extras]" "$@" >&2
    echo "$expected_stamp" >"$venv/installed"
}
