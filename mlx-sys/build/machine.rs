//! Asks the machine's own programs what it has.

use std::env;
use std::process::Command;

use crate::choice::{Machine, Nvidia};
use crate::cuda::Toolkit;
use crate::plan::{Request, Version, version};
use crate::prerequisites::{output, runs};

pub fn examine(request: &Request) -> Machine {
    if request.os == "macos" {
        let obstacle = "Xcode's Metal compiler was not found";
        return Machine {
            obstacle: (!has_metal_compiler()).then(|| obstacle.into()),
            ..Machine::default()
        };
    }
    let Some(nvidia) = nvidia() else { return Machine::default() };
    let architectures = request.cuda_architectures.clone().unwrap_or(nvidia.architectures());
    let obstacle = match Toolkit::find(&architectures) {
        Ok(toolkit) => toolkit.mismatch_with(nvidia.driver),
        Err(obstacle) => Some(obstacle.cause),
    };
    let glibc = output(Command::new("getconf").arg("GNU_LIBC_VERSION"));
    Machine {
        nvidia: Some(nvidia),
        glibc: glibc.and_then(|text| version(text.strip_prefix("glibc")?)),
        obstacle,
    }
}

/// This machine's GPUs, unless the program is for another kind of machine.
pub fn nvidia() -> Option<Nvidia> {
    if env::var_os("HOST") != env::var_os("TARGET") {
        return None;
    }
    let query = ["--query-gpu=driver_version,compute_cap", "--format=csv,noheader"];
    Nvidia::parse(&output(Command::new("nvidia-smi").args(query))?)
}

pub fn has_metal_compiler() -> bool {
    runs(Command::new("xcrun").args(["-sdk", "macosx", "metal", "--version"]))
}

pub fn macos() -> Option<Version> {
    version(&output(Command::new("sw_vers").arg("-productVersion"))?)
}

pub fn macos_sdk() -> Option<Version> {
    version(&output(Command::new("xcrun").args(["-sdk", "macosx", "--show-sdk-version"]))?)
}
