//! Produces the native libraries, from the cache when it has them.

use std::path::Path;
use std::{env, fs};

use crate::cache::{self, Workshop};
use crate::cuda::Toolkit;
use crate::plan::{Gpu, Plan};
use crate::sources::{Files, Origin, Sources, add_tree, digest, entries};
use crate::{Result, prerequisites, progress, setting, store};

/// The headers with which CUDA compiles kernels at run time, in the build and in the cache.
const JIT_HEADERS: &str = "jit-include";

/// Puts the libraries in `out`, so that the Cargo build does not depend on the cache afterwards.
pub fn provide(
    sources: &Sources,
    origin: &Origin,
    plan: &Plan,
    toolkit: Option<&Toolkit>,
    out: &Path,
) -> Result<()> {
    // Not the flags of the `cmake` crate, which follow the Cargo profile.
    let mut flags = String::from("-ffunction-sections -fdata-sections");
    flags.extend(setting("CXXFLAGS").map(|extra| format!(" {extra}")));
    let mut tools = prerequisites::compiler()?.arg("--version").output()?.stdout;
    tools.extend(plan.macos_sdk.iter().flat_map(|sdk| format!("{sdk:?}").into_bytes()));
    let (mut options, mut jit_store) = (plan.options.clone(), None);
    if let Some(toolkit) = toolkit {
        // This file names the versions of the headers.
        let versions = &sources.files["mlx/mlx/backend/cuda/CMakeLists.txt"];
        let folder =
            store::path(&format!("cuda-headers-{}", &digest([("", &versions[..])])[..16]))?;
        options.push(("MLX_RS_JIT_HEADERS", folder.join(JIT_HEADERS).display().to_string()));
        options.extend(toolkit.cmake_options());
        tools.extend(toolkit.identity.bytes());
        jit_store = Some(folder);
    }
    let settings = format!("{} {origin:?} {options:?} {flags}", env::var("TARGET")?);
    let configuration = digest([(settings.as_str(), tools.as_slice())]);
    let content = digest(entries(&sources.files).chain([(configuration.as_str(), &[][..])]));

    let root = cache::root()?;
    let finished = root.join("libs").join(&content[..16]);
    if !finished.exists() {
        let work = root.join("work").join(&configuration[..16]);
        let workshop = Workshop::enter(work, "MLX_RS_CACHE_DIR")?;
        // The build that held the lock may have made the same libraries.
        if !finished.exists() {
            workshop.run(|| {
                cache::mirror(&sources.files, &workshop.folder.join("src"))?;
                configure(&workshop.folder, origin, plan, &options, &flags)?;
                compile(&workshop.folder, origin)
            })?;
            publish(&workshop, plan, &finished)?;
        }
    }
    for entry in fs::read_dir(&finished)? {
        let entry = entry?;
        if entry.file_name() != JIT_HEADERS {
            fs::copy(entry.path(), out.join(entry.file_name()))?;
        }
    }
    match jit_store {
        Some(folder) => store::provide(&folder, |draft| copy_jit_headers(&finished, draft)),
        None => Ok(()),
    }
}

fn configure(
    work: &Path,
    origin: &Origin,
    plan: &Plan,
    options: &[(&str, String)],
    flags: &str,
) -> Result<()> {
    let mut cmake = cmake::Config::new(work.join("src/vendor"));
    // The crate always builds something, and shows no output until it has.
    cmake.out_dir(work).profile("Release").build_target("nothing");
    cmake.define("CMAKE_C_FLAGS", flags).define("CMAKE_CXX_FLAGS", flags);
    for (option, value) in options {
        cmake.define(option, value);
    }
    if let Some(prefix) = origin.prefix() {
        cmake.define("MLX_RS_PREFIX", prefix);
    } else if plan.macos_version.is_none() {
        use_installed_headers(&mut cmake, work, plan)?;
    }
    prerequisites::without_panic(|| cmake.build()).ok_or("CMake failed, for the reason above")?;
    Ok(())
}

fn compile(work: &Path, origin: &Origin) -> Result<()> {
    let mut build = prerequisites::cmake();
    build.arg("--build").arg(work.join("build")).arg("--parallel").arg(env::var("NUM_JOBS")?);
    build.env("NINJA_STATUS", "[%p] ");
    let what = if origin.prefix().is_some() { "MLX's C API" } else { "MLX" };
    progress::run(build, progress::percentages(what))
}

/// MLX downloads fmt and nlohmann/json unless it is shown installed copies.
fn use_installed_headers(cmake: &mut cmake::Config, work: &Path, plan: &Plan) -> Result<()> {
    let include = Path::new("/usr/include");
    // nvcc rejects the fmt that distributions have.
    if include.join("fmt/format.h").exists() && plan.gpu != Gpu::Cuda {
        cmake.define("USE_SYSTEM_FMT", "ON");
    }
    if include.join("nlohmann/json.hpp").exists() {
        let link = work.join("json/single_include/nlohmann");
        if !link.is_symlink() {
            fs::create_dir_all(work.join("json/single_include"))?;
            std::os::unix::fs::symlink(include.join("nlohmann"), link)?;
        }
        cmake.define("FETCHCONTENT_SOURCE_DIR_JSON", work.join("json"));
    }
    Ok(())
}

fn publish(workshop: &Workshop, plan: &Plan, finished: &Path) -> Result<()> {
    let (work, draft) = (&workshop.folder, workshop.empty_draft()?);
    let archives = plan.libraries.iter().filter_map(|library| library.strip_prefix("static="));
    let mut products =
        Vec::from_iter(archives.map(|name| work.join(format!("build/lib/lib{name}.a"))));
    match plan.gpu {
        Gpu::Metal => products.push(work.join("build/mlx/mlx/backend/metal/kernels/mlx.metallib")),
        Gpu::Cuda => {
            products.push(work.join("build/CMakeCache.txt"));
            copy_jit_headers(&work.join("build"), &draft)?;
        }
        Gpu::None => {}
    }
    for product in products {
        fs::copy(&product, draft.join(product.file_name().unwrap_or_default()))
            .map_err(|error| format!("the build did not leave {}: {error}", product.display()))?;
    }
    fs::create_dir_all(finished.parent().unwrap_or(finished))?;
    Ok(fs::rename(draft, finished)?)
}

fn copy_jit_headers(from: &Path, to: &Path) -> Result<()> {
    let mut headers = Files::new();
    add_tree(&mut headers, JIT_HEADERS, &from.join(JIT_HEADERS), &[""])?;
    cache::mirror(&headers, to)
}
