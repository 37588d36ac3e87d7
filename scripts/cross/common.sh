# What the checks of other platforms share. They run on x86-64 Debian, from the repository's root.
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
root=$PWD
cross=$root/target/cross
scripts/setup --cross
unset MLX_PREFIX MLX_SOURCE_DIR MLX_RS_BUILD MACOSX_DEPLOYMENT_TARGET

# use_rust VERSION TARGET makes that Rust the current one, with its library for the target.
use_rust() {
    local version=$1 target=$2 folder=$cross/rust-$1
    export CARGO_TARGET_DIR=$cross/build-$version CARGO_INCREMENTAL=0
    if ! command -v micromamba >/dev/null; then
        rustup toolchain install "$version" --profile minimal --component clippy --target "$target"
        export RUSTUP_TOOLCHAIN=$version
        return
    fi
    # conda-forge's build, for machines on which rustup cannot download.
    if [[ ! -d $folder/lib/rustlib/$target ]]; then
        micromamba create --quiet --yes --no-deps --prefix "$folder" --channel conda-forge \
            {rust,rust-std-x86_64-unknown-linux-gnu,"rust-std-$target"}="$version"
    fi
    PATH=$folder/bin:$PATH
}

fail() {
    echo "$*" >&2
    exit 1
}
