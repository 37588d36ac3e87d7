//! The parts of the build script that decide, given machines that we describe.

#[allow(dead_code)]
#[path = "../../../mlx-sys/build/choice.rs"]
mod choice;
#[allow(dead_code)]
#[path = "../../../mlx-sys/build/plan.rs"]
mod plan;

mod choices;
mod options;

use plan::Request;

fn linux() -> Request {
    Request { os: "linux".into(), arch: "x86_64".into(), metal: true, ..Request::default() }
}

fn cuda() -> Request {
    Request { cuda: true, cuda_architectures: Some("90a".into()), ..linux() }
}

fn macos(version: Option<&str>) -> Request {
    let (macos_version, macos_sdk) = (version.map(str::to_owned), Some((26, 5)));
    Request { os: "macos".into(), arch: "aarch64".into(), macos_version, macos_sdk, ..linux() }
}
