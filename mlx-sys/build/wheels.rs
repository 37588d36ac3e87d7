//! Downloads Apple's build of MLX, and lets a program find it with no linker arguments of its own.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::choice::Wheel;
use crate::sources::digest;
use crate::{Result, prerequisites, progress, store};

/// `mlx::core::allocator::allocator()`, which every program calls as it starts MLX.
const FIRST_CALL: &str = "_ZN3mlx4core9allocator9allocatorEv";

/// Returns the wheel's folder with `include/` and `lib/`.
pub fn provide(wheel: Wheel, arch: &str) -> Result<PathBuf> {
    let name = wheel.list();
    let list =
        Path::new(&env::var("CARGO_MANIFEST_DIR")?).join(format!("vendor/wheels/{name}.txt"));
    let platforms = wheel.platforms(arch);
    let content = digest([(platforms[0].as_str(), fs::read(&list)?.as_slice())]);
    let site = store::path(&format!("{name}-{}", &content[..16]))?;
    store::provide(&site, |draft| {
        prerequisites::pip()?;
        progress::say(&format!("Downloading into {}", site.display()));
        install(&list, &platforms, draft)?;
        match wheel {
            // Quantized products include `crt/`. CUDA 13's wheels put it where MLX looks.
            Wheel::Cuda12 => Ok(fs::rename(
                draft.join("nvidia/cuda_nvcc/include/crt"),
                draft.join("nvidia/cuda_runtime/include/crt"),
            )?),
            Wheel::Metal(_) => rename_dylib(draft, &site),
            Wheel::Cpu | Wheel::Cuda13 => Ok(()),
        }
    })?;
    Ok(site.join("mlx"))
}

/// pip knows the user's mirrors and proxies, and refuses a file whose digest is not in `list`.
fn install(list: &Path, platforms: &[String], folder: &Path) -> Result<()> {
    let mut pip = Command::new("python3");
    pip.args(["-m", "pip", "install", "--require-hashes", "--no-deps", "--only-binary=:all:"]);
    pip.args(["--no-compile", "--no-user", "--python-version=3.12", "--progress-bar=off"]);
    pip.args(platforms.iter().map(|platform| format!("--platform={platform}")));
    pip.arg("--requirement").arg(list).arg("--target").arg(folder);
    pip.env("PIP_REQUIRE_VIRTUALENV", "0").env("PYTHONUNBUFFERED", "1");
    let installed = progress::run(pip, |line| {
        if let Some(package) = line.strip_prefix("Collecting ") {
            progress::say(&format!("Downloading {}", package.split(' ').next().unwrap_or(package)));
        }
    });
    installed.map_err(|error| {
        format!("cannot download Apple's wheel: {error}. MLX_RS_BUILD=source does without it")
            .into()
    })
}

/// A program looks for a dylib under the name that is written inside it.
fn rename_dylib(draft: &Path, site: &Path) -> Result<()> {
    const LIBRARY: &str = "mlx/lib/libmlx.dylib";
    let mut rename = Command::new("install_name_tool");
    rename.args(["-change", "@rpath/libjaccl.dylib", "@loader_path/libjaccl.dylib"]);
    rename.arg("-id").arg(site.join(LIBRARY)).arg(draft.join(LIBRARY));
    progress::run(rename, |_| {})?;
    // Apple silicon loads no changed file until it is signed again.
    let mut sign = Command::new("codesign");
    sign.args(["--force", "--sign", "-"]).arg(draft.join(LIBRARY));
    progress::run(sign, |_| {})
}

/// On Linux, links a stand-in whose name is the full path of `libmlx.so`. The linker copies that
/// name into the program, and the loader then opens the real library.
pub fn link_by_path(prefix: &Path, out: &Path) -> Result<()> {
    let source = out.join("mlxpath.c");
    fs::write(&source, format!("void {FIRST_CALL}(void) {{}}\n"))?;
    let mut compile = cc::Build::new().try_get_compiler()?.to_command();
    compile.args(["-shared", "-fPIC", "-fvisibility=default", "-Xlinker", "-soname", "-Xlinker"]);
    compile.arg(prefix.join("lib/libmlx.so")).arg(source).arg("-o").arg(out.join("libmlxpath.so"));
    progress::run(compile, |_| {})?;
    println!("cargo::rustc-link-lib=dylib=mlxpath");
    Ok(())
}
