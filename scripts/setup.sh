#!/bin/sh
# Usage: setup.sh VENV [EXTRAS [oldest]]. Makes the environment and installs this checkout into it,
# once. With `oldest`, each dependency is installed at exactly the minimum that it is declared with.
set -eu
venv=$1
extras=${2:-}
versions=${3:-}
stamp="$venv/installed-$extras"

# An Intel build of Python runs on Apple silicon, but MLX has no package for it.
suitable() {
    "$1" -c 'import ensurepip, platform, sys
sys.exit(sys.version_info < (3, 11) or (sys.platform == "darwin" and platform.machine() != "arm64"))' \
        >/dev/null 2>&1
}

find_python() {
    if [ -n "${PYTHON:-}" ]; then
        suitable "$PYTHON" && echo "$PYTHON"
        return
    fi
    for candidate in python3 python3.14 python3.13 python3.12 python3.11 python \
        /opt/homebrew/bin/python3 "$(uv python find --system '>=3.11' 2>/dev/null || true)"; do
        if suitable "$candidate"; then
            echo "$candidate"
            return
        fi
    done
    return 1
}

if ! suitable "$venv/bin/python"; then
    python=$(find_python) || {
        cat >&2 <<'END'
mlx-qnext needs Python 3.11 or newer, with venv; on a Mac, a build for Apple silicon.
  macOS:   brew install python     (or the installer from python.org)
  Debian:  sudo apt install python3-venv
Then run make again. To choose one yourself: make run PYTHON=/path/to/python3
END
        exit 1
    }
    echo "Creating $venv with $python" >&2
    rm -f "$venv"/installed-*
    # venv would keep an older interpreter's links. Only a real environment is ever cleared.
    if [ -f "$venv/pyvenv.cfg" ]; then clear=--clear; else clear=; fi
    "$python" -m venv $clear "$venv"
fi

if [ ! -f "$stamp" ] || [ -n "$(find pyproject.toml -newer "$stamp")" ]; then
    echo "Installing into $venv; this takes a minute the first time" >&2
    package=".${extras:+[$extras]}"
    if [ "$versions" = oldest ]; then
        "$venv/bin/python" -c 'import tomllib
for line in tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]:
    print(line.replace(">=", "==", 1))' >"$venv/oldest.txt"
        # pip takes a minute or more to find the releases that go with old ones.
        "$venv/bin/python" -m pip install --quiet --disable-pip-version-check uv >&2
        "$venv/bin/uv" pip install --quiet --python "$venv" -e "$package" -r "$venv/oldest.txt"
    else
        "$venv/bin/python" -m pip install --quiet --disable-pip-version-check -e "$package" >&2
    fi
    touch "$stamp"
fi
