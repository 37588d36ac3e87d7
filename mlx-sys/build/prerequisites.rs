//! Stops the build before anything slow when a tool or library is missing.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, panic};

use crate::cuda::Toolkit;
use crate::plan::{Gpu, Plan, Request};
use crate::{Result, machine, setting};

pub fn libclang() -> Result<()> {
    let found = without_panic(bindgen::clang_version).is_some();
    require(found, "libclang", "libclang-dev", "xcode-select --install")
}

pub fn native(plan: &Plan) -> Result<()> {
    require(runs(cmake().arg("--version")), "cmake", "cmake", "brew install cmake")?;
    let has_compiler = runs(compiler()?.arg("--version"));
    require(has_compiler, "a C++ compiler", "build-essential", "xcode-select --install")?;
    if plan.blas == "OpenBLAS" {
        let packages = "libopenblas-dev liblapacke-dev";
        require(links_openblas()?, "OpenBLAS with its LAPACK headers", packages, "")?;
    }
    if plan.gpu == Gpu::Metal && !machine::has_metal_compiler() {
        return Err("compiling MLX for Metal needs Xcode's Metal compiler, which was not found. \
                    Install Xcode and run `xcodebuild -downloadComponent MetalToolchain`. \
                    Or set MLX_RS_BUILD=wheel, which needs no Xcode"
            .into());
    }
    Ok(())
}

pub fn cuda(request: &Request) -> Result<Toolkit> {
    let architectures = request.cuda_architectures.as_deref();
    let toolkit = Toolkit::find(architectures.unwrap_or_default());
    let toolkit = toolkit.map_err(|obstacle| obstacle.message())?;
    architectures.ok_or("no NVIDIA GPU was found; set MLX_CUDA_ARCHITECTURES, such as to 90a")?;
    Ok(toolkit)
}

pub fn pip() -> Result<()> {
    let found = runs(Command::new("python3").args(["-m", "pip", "--version"]));
    require(found, "pip", "python3-pip", "xcode-select --install")
}

pub fn cmake() -> Command {
    Command::new(setting("CMAKE").unwrap_or_else(|| "cmake".into()))
}

pub fn compiler() -> Result<Command> {
    Ok(Command::new(cc::Build::new().cpp(true).cargo_warnings(false).try_get_compiler()?.path()))
}

pub fn clang_runtime_folder() -> Result<PathBuf> {
    let printed = compiler()?.arg("-print-resource-dir").output()?.stdout;
    Ok(PathBuf::from(String::from_utf8(printed)?.trim()).join("lib/darwin"))
}

fn links_openblas() -> Result<bool> {
    let probe = PathBuf::from(env::var("OUT_DIR")?).join("openblas-probe");
    let source = probe.with_extension("c");
    let program = "#include <cblas.h>\n#include <lapacke.h>\n\
                   int main(void) { return (int)cblas_sdot(0, 0, 1, 0, 1); }\n";
    fs::write(&source, program)?;
    let mut command = cc::Build::new().try_get_compiler()?.to_command();
    Ok(runs(command.arg(source).arg("-o").arg(probe).arg("-lopenblas")))
}

/// Calls a function of a crate that has no other way to report a failure.
pub fn without_panic<T>(call: impl FnOnce() -> T) -> Option<T> {
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let outcome = panic::catch_unwind(panic::AssertUnwindSafe(call));
    panic::set_hook(hook);
    outcome.ok()
}

pub fn runs(command: &mut Command) -> bool {
    output(command).is_some()
}

/// What `command` prints, if it succeeds.
pub fn output(command: &mut Command) -> Option<String> {
    let output = command.output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn require(found: bool, what: &str, debian_packages: &str, macos_command: &str) -> Result<()> {
    if found {
        return Ok(());
    }
    let command = if cfg!(target_os = "macos") {
        macos_command.to_owned()
    } else {
        format!("sudo apt-get install {debian_packages}")
    };
    Err(format!(
        "building MLX needs {what}, which was not found. Install it with:\n\n    {command}\n"
    )
    .into())
}
