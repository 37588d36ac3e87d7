//! Compiles MLX, mlx-c and the shim once for each machine, and generates their declarations.

mod bindings;
mod cache;
mod choice;
mod cuda;
mod machine;
mod native;
mod patches;
mod pin;
mod plan;
mod prerequisites;
mod progress;
mod sources;
mod store;
mod wheels;

use std::path::{Path, PathBuf};
use std::{env, fs, process};

use choice::{Build, Choice, Mode};
use plan::{Gpu, Plan, Request};
use sources::{Origin, Sources};

type Result<T, E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

fn main() {
    if let Err(error) = run() {
        eprintln!("error: {error}");
        process::exit(1);
    }
}

fn run() -> Result<()> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let mut origin = Origin::from_environment()?;
    let mut request = request(&origin)?;
    let builds_native = setting("DOCS_RS").is_none();
    let choice = if builds_native { choose(&request, &origin)? } else { Choice::AS_ASKED };
    request.cuda |= choice.build == Build::Cuda;
    request.prebuilt |= matches!(choice.build, Build::Wheel(_));
    if request.cuda && request.cuda_architectures.is_none() {
        request.cuda_architectures = machine::nvidia().map(|nvidia| nvidia.architectures());
    }
    let plan = Plan::new(&request)?;

    prerequisites::libclang()?;
    let mut toolkit = None;
    if builds_native {
        prerequisites::native(&plan)?;
        if plan.gpu == Gpu::Cuda {
            toolkit = Some(prerequisites::cuda(&request)?);
        }
    }
    announce(&choice, &plan, &origin);
    if let Build::Wheel(wheel) = choice.build {
        origin.set_prefix(wheels::provide(wheel, &request.arch)?);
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
        native::provide(&sources, &origin, &plan, toolkit.as_ref(), &libraries)?;
        link(&plan, &origin, choice.build, &libraries)?;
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

fn has_feature(name: &str) -> bool {
    env::var_os(format!("CARGO_FEATURE_{name}")).is_some()
}

fn request(origin: &Origin) -> Result<Request> {
    let os = env::var("CARGO_CFG_TARGET_OS")?;
    let is_mac = os == "macos";
    Ok(Request {
        os,
        arch: env::var("CARGO_CFG_TARGET_ARCH")?,
        metal: has_feature("METAL"),
        cuda: has_feature("CUDA"),
        prebuilt: origin.prefix().is_some(),
        macos_version: setting("MACOSX_DEPLOYMENT_TARGET"),
        macos_host: is_mac.then(machine::macos).flatten(),
        macos_sdk: is_mac.then(machine::macos_sdk).flatten(),
        metal_jit: setting("MLX_METAL_JIT"),
        cuda_architectures: setting("MLX_CUDA_ARCHITECTURES"),
    })
}

fn choose(request: &Request, origin: &Origin) -> Result<Choice> {
    let mode = Mode::new(setting("MLX_RS_BUILD").as_deref(), has_feature("AUTO_GPU"))?;
    // Whoever names an MLX has chosen already.
    if mode == Mode::Source || origin.names_mlx() {
        return Ok(Choice::AS_ASKED);
    }
    Ok(Choice::new(mode, request, &machine::examine(request)))
}

fn announce(choice: &Choice, plan: &Plan, origin: &Origin) {
    let description = choice.describe(&plan.description);
    // For `mlx doctor`.
    println!("cargo::metadata=build={description}");
    if origin.names_mlx() {
        return;
    }
    for line in [&format!("MLX: {description}"), choice.alternative()] {
        if !progress::say(line) && choice.reason.is_some() {
            println!("cargo::warning={line}");
        }
    }
}

fn link(plan: &Plan, origin: &Origin, build: Build, libraries: &Path) -> Result<()> {
    let search = |folder: &Path| println!("cargo::rustc-link-search=native={}", folder.display());
    search(libraries);
    let mut shared_folders = Vec::new();
    if let Some(prefix) = origin.prefix() {
        if matches!(build, Build::Wheel(_)) && plan.macos_version.is_none() {
            wheels::link_by_path(prefix, libraries)?;
        }
        search(&prefix.join("lib"));
        shared_folders.push(prefix.join("lib"));
    }
    for library in &plan.libraries {
        println!("cargo::rustc-link-lib={library}");
    }
    if plan.needs_clang_runtime {
        search(&prerequisites::clang_runtime_folder()?);
    }
    if plan.gpu == Gpu::Cuda {
        shared_folders = cuda::link(libraries)?;
    }
    // Cargo gives linker arguments to this package alone, so dependents repeat them.
    let arguments = plan.link_arguments(&shared_folders);
    arguments.iter().for_each(|argument| println!("cargo::rustc-link-arg={argument}"));
    if !arguments.is_empty() {
        println!("cargo::metadata=link_args={}", arguments.join("\t"));
    }
    Ok(())
}
