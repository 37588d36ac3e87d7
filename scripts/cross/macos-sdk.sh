# Sets up Cargo and CMake to compile for Apple silicon without Apple's SDK, in $work. Zig supplies
# clang, the headers of libc++ and of macOS's C library, and the list of libSystem's symbols.
zig=$work/zig/ziglang sdk=$work/MacOSX.sdk bin=$work/bin
[[ -d $zig ]] || python3 -m pip install -q --no-deps --no-compile --target "$work/zig" ziglang==0.17.1

# Leaves an unchanged file's time alone, so that a second run rebuilds nothing.
put() {
    local text
    text=$(cat)
    mkdir -p "$(dirname "$1")"
    [[ -f $1 && $(<"$1") == "$text" ]] || printf '%s\n' "$text" >"$1"
    chmod +x "$1"
}
link() { mkdir -p "$(dirname "$2")" && ln -sfn "$1" "$2"; }

# An SDK in which only libSystem has symbols.
empty_library() {
    put "$sdk/$1" <<<"--- !tapi-tbd
tbd-version: 4
targets: [ arm64-macos ]
install-name: '$2'
..."
}
link "$zig/lib/libc/include/any-darwin-any" "$sdk/usr/include"
# Rust's linker does not know the newest architecture.
sed 's/arm64e\.x1-/arm64e-/g' "$zig/lib/libc/darwin/libSystem.tbd" | put "$sdk/usr/lib/libSystem.tbd"
for name in c m; do link libSystem.tbd "$sdk/usr/lib/lib$name.tbd"; done
for name in c++.1 iconv.2 objc.A; do empty_library "usr/lib/lib${name%.*}.tbd" "/usr/lib/lib$name.dylib"; done
for name in Accelerate CoreFoundation Foundation IOKit Metal QuartzCore Security; do
    path=System/Library/Frameworks/$name.framework/$name
    empty_library "$path.tbd" "/$path"
done
# All that metal-cpp needs from the frameworks' headers.
put "$sdk/System/Library/Frameworks/CoreFoundation.framework/Headers/CoreFoundation.h" <<<'#include <mach/mach.h>
#include <dispatch/dispatch.h>
typedef double CFTimeInterval;'
put "$sdk/System/Library/Frameworks/IOSurface.framework/Headers/IOSurfaceRef.h" <<<'typedef struct __IOSurface* IOSurfaceRef;'
link "$zig/lib/include" "$work/resources/include"
link "$zig/lib/libcxx/include" "$work/libcxx"
put "$work/resources/lib/darwin/libclang_rt.osx.a" <<<'!<arch>'

# With the availability annotations, using what macOS 14's libc++ lacks is an error, as with Xcode.
libcxx=(ABI_VERSION=1 ABI_NAMESPACE=__1 HAS_THREADS=1 HAS_MONOTONIC_CLOCK HAS_TERMINAL HAS_MUSL_LIBC=0
    HAS_VENDOR_AVAILABILITY_ANNOTATIONS=1 HAS_FILESYSTEM=1 HAS_RANDOM_DEVICE HAS_LOCALIZATION HAS_UNICODE
    HAS_WIDE_CHARACTERS PSTL_BACKEND_SERIAL HARDENING_MODE=_LIBCPP_HARDENING_MODE_NONE
    ASSERTION_SEMANTIC_DEFAULT=_LIBCPP_ASSERTION_SEMANTIC_IGNORE)
lld=$(rustc --print target-libdir)/../bin/gcc-ld/ld64.lld
clang="'$zig/zig' clang --target=arm64-apple-macosx -mmacosx-version-min=14.0 -isysroot '$sdk' \
-resource-dir '$work/resources' -fuse-ld=lld --ld-path='$lld' -mlinker-version=1000 -Qunused-arguments"
put "$bin/mac-clang" <<<"#!/bin/sh
exec $clang \"\$@\""
# Most of MLX needs Apple's frameworks. Of its files, only those that we patch are compiled. All is
# compiled for the oldest macOS, whatever the build asks for.
put "$bin/mac-clang++" <<SCRIPT
#!/usr/bin/env bash
flags=(-O0 -mmacosx-version-min=14.0 -idirafter '$work/json/single_include')
file=\${*: -1}
case \$file in
*/backend/cpu/svd.cpp) flags+=(-UMLX_USE_ACCELERATE -I'$work/lapack') ;;&
*/src/mlx/*.cpp)
    grep -qxF -- "--- a/\${file##*/src/}" '$root'/vendor/patches/*.patch || set -- "\${@:1:\$#-1}" -x c++ /dev/null ;;
esac
exec $clang --driver-mode=g++ -fno-cxx-modules -nostdinc++ -isystem '$work/libcxx' ${libcxx[*]/#/-D_LIBCPP_} "\$@" "\${flags[@]}"
SCRIPT

# The programs of a Mac with macOS 26.2. It has the Metal compiler only if HAS_XCODE is set.
put "$bin/sw_vers" <<<$'#!/bin/sh\necho 26.2'
put "$bin/xcrun" <<SCRIPT
#!/usr/bin/env bash
case "\$*" in
*--show-sdk-version*) echo 26.2 ;;
*--show-sdk-path*) echo '$sdk' ;;
*'metal --version') [[ \$HAS_XCODE ]] ;;
*'-E -x metal -P -') cat >/dev/null; [[ \$* == *min=14.* ]] && echo 310 || echo 400 ;;
*' -o '*) echo 'not really Metal' >"\${*: -1}" ;;
esac
SCRIPT
link /bin/bash "$bin/zsh"
link /bin/true "$bin/codesign"
link "$(llvm-config --bindir)/llvm-install-name-tool" "$bin/install_name_tool"

# What CMake would download, from Debian. metal-cpp comes from Apple's wheel.
link /usr/include/nlohmann "$work/json/single_include/nlohmann"
link /usr/include/fmt "$work/fmt/fmt"
put "$work/fmt/CMakeLists.txt" <<'CMAKE'
add_library(fmt-header-only INTERFACE)
add_library(fmt::fmt-header-only ALIAS fmt-header-only)
target_include_directories(fmt-header-only SYSTEM INTERFACE .)
target_compile_definitions(fmt-header-only INTERFACE FMT_HEADER_ONLY FMT_CONSTEVAL=)
CMAKE
for header in /usr/include/lapack*.h; do link "$header" "$work/lapack/${header##*/}"; done
put "$work/lapack/cblas.h" <<<'// svd.cpp needs nothing from here.'
put "$work/toolchain.cmake" <<CMAKE
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_OSX_SYSROOT $sdk CACHE PATH "")
set(CMAKE_C_COMPILER $bin/mac-clang)
set(CMAKE_CXX_COMPILER $bin/mac-clang++)
set(CMAKE_AR $(command -v llvm-ar) CACHE PATH "")
set(CMAKE_RANLIB $(command -v llvm-ranlib) CACHE PATH "")
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(FETCHCONTENT_SOURCE_DIR_METAL_CPP $work/wheel/include/metal_cpp CACHE PATH "")
set(FETCHCONTENT_SOURCE_DIR_JSON $work/json CACHE PATH "")
set(FETCHCONTENT_SOURCE_DIR_FMT $work/fmt CACHE PATH "")
CMAKE

export PATH=$bin:$PATH SDKROOT=$sdk
export CC_aarch64_apple_darwin=$bin/mac-clang CXX_aarch64_apple_darwin=$bin/mac-clang++
export AR_aarch64_apple_darwin=llvm-ar CMAKE_TOOLCHAIN_FILE_aarch64_apple_darwin=$work/toolchain.cmake
export BINDGEN_EXTRA_CLANG_ARGS_aarch64_apple_darwin="-isysroot $sdk -resource-dir $work/resources"
export CARGO_TARGET_AARCH64_APPLE_DARWIN_LINKER=$bin/mac-clang
