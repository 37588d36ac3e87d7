//! Produces the native libraries, from the cache when it has them.

use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::cache::{self, Workshop};
use crate::plan::{Gpu, Plan};
use crate::sources::{Origin, Sources, digest, entries};
use crate::{Result, prerequisites, setting};

/// Puts the libraries in `out`, so that the Cargo build does not depend on the cache afterwards.
pub fn provide(sources: &Sources, origin: &Origin, plan: &Plan, out: &Path) -> Result<()> {
    // Not the flags of the `cmake` crate, which follow the Cargo profile.
    let mut flags = String::from("-ffunction-sections -fdata-sections");
    flags.extend(setting("CXXFLAGS").map(|extra| format!(" {extra}")));
    let compiler = prerequisites::compiler()?.arg("--version").output()?.stdout;
    let options = format!("{} {origin:?} {:?} {flags}", env::var("TARGET")?, plan.options);
    let configuration = digest([(options.as_str(), compiler.as_slice())]);
    let content = digest(entries(&sources.files).chain([(configuration.as_str(), &[][..])]));

    let root = cache::root()?;
    let finished = root.join("libs").join(&content[..16]);
    if !finished.exists() {
        let workshop = Workshop::enter(root.join("work").join(&configuration[..16]))?;
        // The build that held the lock may have made the same libraries.
        if !finished.exists() {
            workshop.run(|| {
                cache::mirror(&sources.files, &workshop.folder.join("src"))?;
                compile(&workshop.folder, origin, plan, &flags)
            })?;
            publish(&workshop.folder, plan, &finished)?;
        }
    }
    for entry in fs::read_dir(&finished)? {
        let entry = entry?;
        fs::copy(entry.path(), out.join(entry.file_name()))?;
    }
    Ok(())
}

fn compile(work: &Path, origin: &Origin, plan: &Plan, flags: &str) -> Result<()> {
    let mut cmake = cmake::Config::new(work.join("src/vendor"));
    cmake.out_dir(work).profile("Release").build_target("all");
    cmake.define("CMAKE_C_FLAGS", flags).define("CMAKE_CXX_FLAGS", flags);
    for (option, value) in &plan.options {
        cmake.define(option, value);
    }
    if let Some(prefix) = origin.prefix() {
        cmake.define("MLX_RS_PREFIX", prefix);
    } else if plan.macos_version.is_none() {
        use_installed_headers(&mut cmake, work)?;
    }
    cmake.build();
    Ok(())
}

/// MLX downloads fmt and nlohmann/json unless it is shown installed copies.
fn use_installed_headers(cmake: &mut cmake::Config, work: &Path) -> Result<()> {
    let include = Path::new("/usr/include");
    if include.join("fmt/format.h").exists() {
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

fn publish(work: &Path, plan: &Plan, finished: &Path) -> Result<()> {
    let draft = work.join("draft");
    let _ = fs::remove_dir_all(&draft);
    fs::create_dir_all(&draft)?;
    let archives = plan.libraries.iter().filter_map(|library| library.strip_prefix("static="));
    let mut products =
        Vec::from_iter(archives.map(|name| work.join(format!("build/lib/lib{name}.a"))));
    match plan.gpu {
        Gpu::Metal => products.push(work.join("build/mlx/mlx/backend/metal/kernels/mlx.metallib")),
        Gpu::Cuda => products.push(work.join("build/CMakeCache.txt")),
        Gpu::None => {}
    }
    for product in products {
        fs::copy(&product, draft.join(product.file_name().unwrap_or_default()))
            .map_err(|error| format!("the build did not leave {}: {error}", product.display()))?;
    }
    fs::create_dir_all(finished.parent().unwrap_or(finished))?;
    Ok(fs::rename(draft, finished)?)
}

/// The folders in which CMake found CUDA's libraries, and whether NCCL was among them.
pub fn cuda_link_inputs(out: &Path) -> Result<(Vec<PathBuf>, bool)> {
    let cache = fs::read_to_string(out.join("CMakeCache.txt"))?;
    let found = cache.lines().filter_map(|line| line.split_once(":FILEPATH="));
    let libraries: Vec<_> = found
        .filter(|(key, path)| {
            let key = key.to_uppercase();
            ["CUDA", "CUDNN", "NCCL"].iter().any(|name| key.starts_with(name))
                && path.contains(".so")
        })
        .map(|(_, path)| Path::new(path))
        .collect();
    let has_nccl = libraries.iter().any(|path| path.ends_with("libnccl.so"));
    let mut folders: Vec<_> = libraries.iter().filter_map(|path| path.parent()).collect();
    folders.sort();
    folders.dedup();
    Ok((folders.into_iter().map(Path::to_owned).collect(), has_nccl))
}
