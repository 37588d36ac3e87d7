//! Compiles MLX, mlx-c and the shim once for each machine, and generates their declarations.

mod bindings;
mod cache;
mod native;
mod patches;
mod pin;
mod plan;
mod prerequisites;
mod sources;

use std::path::{Path, PathBuf};
use std::{env, fs, process};

use plan::{Gpu, Plan, Request};
use sources::{Origin, Sources};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() {
    if let Err(error) = run() {
        eprintln!("error: {error}");
        process::exit(1);
    }
}

fn run() -> Result<()> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let origin = Origin::from_environment()?;
    let plan = Plan::new(&request(&origin)?)?;
    let builds_native = setting("DOCS_RS").is_none();

    prerequisites::libclang()?;
    if builds_native {
        prerequisites::native(&plan)?;
    }
    let sources = Sources::read(&origin, &out)?;
    bindings::generate(&sources, &out)?;

    // The linker would pick up a library left by another mode.
    let libraries = out.join("lib");
    let _ = fs::remove_dir_all(&libraries);
    fs::create_dir_all(&libraries)?;
    // Embedded by the library, and empty unless the build below replaces it.
    fs::write(libraries.join("mlx.metallib"), [])?;
    if builds_native {
        native::provide(&sources, &origin, &plan, &libraries)?;
        link(&plan, &origin, &libraries)?;
    }
    println!("cargo::rustc-env=MLX_SYS_SOURCE={}", origin.label());
    println!("cargo::rustc-env=MLX_SYS_BLAS={}", plan.blas);
    println!("cargo::rustc-env=MLX_SYS_C_VERSION={}", sources.c_api_version()?);
    println!("cargo::metadata=include={}", out.join("include").display());
    if let Some(tree) = &sources.mlx_tree {
        println!("cargo::metadata=source={}", tree.display());
    }
    Ok(())
}

/// Reads a variable that affects the build. An empty one counts as unset.
fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn request(origin: &Origin) -> Result<Request> {
    Ok(Request {
        os: env::var("CARGO_CFG_TARGET_OS")?,
        arch: env::var("CARGO_CFG_TARGET_ARCH")?,
        metal: env::var_os("CARGO_FEATURE_METAL").is_some(),
        cuda: env::var_os("CARGO_FEATURE_CUDA").is_some(),
        prebuilt: origin.prefix().is_some(),
        macos_version: setting("MACOSX_DEPLOYMENT_TARGET"),
        cuda_architectures: setting("MLX_CUDA_ARCHITECTURES"),
    })
}

fn link(plan: &Plan, origin: &Origin, libraries: &Path) -> Result<()> {
    let search = |folder: &Path| println!("cargo::rustc-link-search=native={}", folder.display());
    search(libraries);
    for library in &plan.libraries {
        println!("cargo::rustc-link-lib={library}");
    }
    if plan.needs_clang_runtime {
        search(&prerequisites::clang_runtime_folder()?);
    }
    if plan.gpu == Gpu::Cuda {
        let (folders, nccl) = native::cuda_link_inputs(libraries)?;
        folders.iter().for_each(|folder| search(folder));
        if nccl {
            println!("cargo::rustc-link-lib=dylib=nccl");
        }
    }
    if let Some(prefix) = origin.prefix() {
        let folder = prefix.join("lib");
        search(&folder);
        // Cargo gives linker arguments to this package alone, so dependents repeat them.
        let arguments = plan.prebuilt_link_arguments(&folder.to_string_lossy());
        arguments.iter().for_each(|argument| println!("cargo::rustc-link-arg={argument}"));
        println!("cargo::metadata=link_args={}", arguments.join("\t"));
    }
    Ok(())
}
