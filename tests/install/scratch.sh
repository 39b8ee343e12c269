# Sourced: enters a scratch folder that holds the user's project, and goes when the script ends.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp -r "$(dirname "${BASH_SOURCE[0]}")/project" "$scratch"
cd "$scratch"
[[ $EUID != 0 ]] || chown -R nobody .

as_user() {
    if [[ $EUID = 0 ]]; then
        HOME=$scratch setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups "$@"
    else
        "$@"
    fi
}

quietly() {
    as_user "$@" >"$scratch/log" 2>&1 || { cat "$scratch/log" && exit 1; }
}

build_and_run_project() {
    quietly cmake -S project -B build "$@"
    quietly cmake --build build --parallel "$(nproc)"
    quietly ctest --test-dir build --output-on-failure --no-tests=error
}
