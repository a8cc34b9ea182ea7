#!/bin/sh
# Prints the bin folder of a Python environment that holds the named lists of [tools] in
# images/pins.toml, and makes it on first use.
set -eu
root=$(dirname "$(dirname "$(readlink -f "$0")")")
wanted=$(for list; do sed -n "s/^$list = \[\(.*\)\]/\1/p" "$root/images/pins.toml"; done | tr -d '",\r')
python=${PYTHON:-python3}
cache=${ANYCARD_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/anycard}
venv=$cache/tools-$(echo "$python $wanted" | sha256sum | cut -c1-16)
fail() { echo "anycard: $1" >&2; exit 2; }
ready() { [ -e "$venv/ready" ] && [ -x "$venv/bin/python" ]; }

if ! ready; then
    mkdir -p "$cache/locks" 2>/dev/null || fail "cannot write to $cache. Set ANYCARD_CACHE to another folder."
    exec 9>"$cache/locks/${venv##*/}"
    flock 9
    if ! ready; then
        "$python" -c 'import ensurepip, tomllib' 2>/dev/null ||
            fail "$python is not Python 3.11 or later with venv. Install python3-venv, or set PYTHON."
        echo "anycard: setting up the $* tools" >&2
        # shellcheck disable=SC2086 # One word for each requirement.
        if ! { "$python" -m venv --clear "$venv" && "$venv/bin/pip" install $wanted; } >"$venv.log" 2>&1; then
            rm -rf "$venv"
            fail "cannot install the tools. Check the network and the disk; the log is $venv.log"
        fi
        touch "$venv/ready"
    fi
fi
# `anycard prune` keeps what the checkouts on this list use. The cache may be read-only.
grep -qsxF "$root" "$venv/checkouts" || (printf '%s\n' "$root" >>"$venv/checkouts") 2>/dev/null || true
echo "$venv/bin"
