//! Finds NVIDIA's toolkit before a build, and its libraries afterwards.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::plan::{Version, version};
use crate::prerequisites::{cmake, output};
use crate::{Result, setting};

/// Earlier versions insist on nvToolsExt, which CUDA no longer has.
const OLDEST_CMAKE: [u32; 3] = [3, 25, 2];
/// The oldest driver for each major version of the toolkit.
const DRIVERS: [(u32, u32); 2] = [(12, 525), (13, 580)];
const INSTALL_TOOLKIT: &str = "Install CUDA 12 or 13, or set CUDA_HOME to its folder";

/// Why MLX's CUDA back end cannot be compiled.
pub struct Obstacle {
    pub cause: String,
    remedy: &'static str,
}

impl Obstacle {
    pub fn message(&self) -> String {
        format!(
            "cannot compile MLX for CUDA: {}. {}. Or set MLX_RS_BUILD=wheel, which needs no toolkit",
            self.cause, self.remedy
        )
    }
}

fn stop<T>(cause: impl Into<String>, remedy: &'static str) -> Result<T, Obstacle> {
    Err(Obstacle { cause: cause.into(), remedy })
}

pub struct Toolkit {
    nvcc: PathBuf,
    version: Version,
    cudnn: Option<PathBuf>,
    /// The exact versions of nvcc and cuDNN, which belong in the key of a cached build.
    pub identity: String,
}

impl Toolkit {
    /// Checks, in about a second, all that would otherwise stop a long build.
    pub fn find(architectures: &str) -> Result<Self, Obstacle> {
        let found = find_nvcc().and_then(|nvcc| {
            let identity = output(Command::new(&nvcc).arg("--version"))?;
            Some((nvcc, version(identity.split_once("release ")?.1)?, identity))
        });
        let Some((nvcc, version @ (major, minor), identity)) = found else {
            return stop("nvcc was not found", INSTALL_TOOLKIT);
        };
        // An upgrade replaces the files in this folder.
        println!("cargo::rerun-if-changed={}", nvcc.parent().unwrap_or(&nvcc).display());
        if version == (13, 1) || DRIVERS.iter().all(|&(known, _)| known != major) {
            let remedy = "Install any CUDA 12 or 13 but 13.1";
            return stop(format!("MLX does not support CUDA {major}.{minor}"), remedy);
        }
        let cudnn = setting("CUDNN_PATH").map(PathBuf::from);
        let mut toolkit = Self { nvcc, version, cudnn, identity };
        toolkit.check_architectures(architectures)?;
        toolkit.identity += &toolkit.cudnn_version()?;
        check_cmake()?;
        Ok(toolkit)
    }

    /// Why this driver cannot run what the toolkit compiles, if it cannot.
    pub fn mismatch_with(&self, driver: u32) -> Option<String> {
        let major = self.version.0;
        let is_old = DRIVERS.iter().any(|&(known, oldest)| known == major && driver < oldest);
        is_old.then(|| format!("NVIDIA's driver {driver} is too old for CUDA {major}"))
    }

    pub fn cmake_options(&self) -> Vec<(&'static str, String)> {
        let mut options = vec![("CMAKE_CUDA_COMPILER", self.nvcc.display().to_string())];
        if let Some(cudnn) = &self.cudnn {
            let folder = cudnn.display().to_string();
            options
                .extend([("CUDNN_INCLUDE_PATH", folder.clone()), ("CUDNN_LIBRARY_PATH", folder)]);
        }
        options
    }

    fn check_architectures(&self, architectures: &str) -> Result<(), Obstacle> {
        let known = output(Command::new(&self.nvcc).arg("--list-gpu-arch")).unwrap_or_default();
        // Words such as `native` are left to CMake.
        let numbers = architectures.split(|c: char| !c.is_ascii_digit());
        for number in numbers.filter(|number| !number.is_empty()) {
            if !known.lines().any(|line| line.strip_prefix("compute_") == Some(number)) {
                let (major, minor) = self.version;
                let remedy = "Install a toolkit that can, or change MLX_CUDA_ARCHITECTURES";
                return stop(
                    format!("CUDA {major}.{minor} cannot compile for sm_{number}"),
                    remedy,
                );
            }
        }
        Ok(())
    }

    fn cudnn_version(&self) -> Result<String, Obstacle> {
        let probe = Path::new(&env::var_os("OUT_DIR").unwrap_or_default()).join("cudnn-probe.cu");
        let program = "#if __has_include(<cudnn_version.h>)\n#include <cudnn_version.h>\n\
                       found_cudnn CUDNN_MAJOR CUDNN_MINOR CUDNN_PATCHLEVEL\n#endif\n";
        let mut command = Command::new(&self.nvcc);
        command.arg("-E").arg(&probe);
        command.args(setting("CUDAHOSTCXX").map(|compiler| format!("-ccbin={compiler}")));
        command.args(self.cudnn.iter().map(|folder| format!("-I{}/include", folder.display())));
        let Some(text) = fs::write(&probe, program).ok().and_then(|()| output(&mut command)) else {
            let remedy = "Set CUDAHOSTCXX to a g++ that this toolkit supports";
            return stop("nvcc does not work with this C++ compiler", remedy);
        };
        match text.split_once("found_cudnn") {
            // The lines that start with `#` name this build's own folder.
            Some((_, rest)) => Ok(rest.lines().filter(|line| !line.starts_with('#')).collect()),
            None => stop("cuDNN was not found", "Install cuDNN 9, or set CUDNN_PATH to its folder"),
        }
    }
}

fn find_nvcc() -> Option<PathBuf> {
    let homes = ["CUDA_HOME", "CUDA_PATH"].map(setting).into_iter().flatten();
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = (homes.map(|home| Path::new(&home).join("bin")))
        .chain(env::split_paths(&path))
        .chain(["/usr/local/cuda/bin".into()]);
    let named = setting("CUDACXX").map(PathBuf::from);
    named.into_iter().chain(folders.map(|folder| folder.join("nvcc"))).find(|nvcc| nvcc.is_file())
}

fn check_cmake() -> Result<(), Obstacle> {
    let text = output(cmake().arg("--version")).unwrap_or_default();
    let numbers = text.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse::<u32>);
    if numbers.take(3).lt(OLDEST_CMAKE) {
        let remedy = "Install one, for example with `pipx install cmake`";
        return stop("CUDA needs CMake 3.25.2 or later", remedy);
    }
    Ok(())
}

/// Links the libraries that CMake found, and returns the folders in which a program finds them.
pub fn link(out: &Path) -> Result<Vec<PathBuf>> {
    let cache = fs::read_to_string(out.join("CMakeCache.txt"))?;
    let mut folders = Vec::new();
    for (key, path) in cache.lines().filter_map(|line| line.split_once(":FILEPATH=")) {
        let is_nvidias = ["CUDA_", "cudnn_", "NCCL_"].iter().any(|start| key.starts_with(start));
        if !is_nvidias || !path.contains(".so") {
            continue;
        }
        match key {
            // NVIDIA's wheel has only the name with a version.
            "cudnn_LIBRARY" => std::os::unix::fs::symlink(path, out.join("libcudnn.so"))?,
            "NCCL_LIBRARIES" => println!("cargo::rustc-link-lib=dylib=nccl"),
            _ => {}
        }
        folders.extend(Path::new(path).parent().map(Path::to_owned));
    }
    folders.sort();
    folders.dedup();
    for folder in &folders {
        println!("cargo::rustc-link-search=native={}", folder.display());
    }
    // These stand in for the driver while linking, and must never be loaded.
    folders.retain(|folder| !folder.ends_with("stubs"));
    Ok(folders)
}
