//! The build's options and link lines for every target, checked against MLX's own CMake files.

use std::fs;
use std::path::Path;

use super::plan::{self, Gpu, Plan, Request};
use super::{cuda, linux, macos};
use crate::support::skip;

fn option(request: &Request, name: &str) -> Option<String> {
    let options = Plan::new(request).unwrap().options;
    options.into_iter().find(|(option, _)| *option == name).map(|(_, value)| value)
}

fn links(request: &Request, library: &str) -> bool {
    Plan::new(request).unwrap().libraries.contains(&library)
}

/// The text of some of MLX's CMake files, or `None` after saying that the test is skipped.
fn cmake(folders: &[&str]) -> Option<String> {
    let Some(source) = option_env!("MLX_SOURCE") else {
        skip("a prebuilt MLX has no CMake files");
        return None;
    };
    let read = |folder| fs::read_to_string(Path::new(source).join(folder).join("CMakeLists.txt"));
    Some(folders.iter().map(|folder| read(folder).unwrap()).collect())
}

/// The words that follow `prefix` in `text`.
fn words_after<'a>(text: &'a str, prefix: &'a str) -> impl Iterator<Item = &'a str> {
    let word = |rest: &'a str| rest.split(|c: char| !c.is_alphanumeric() && c != '_').next();
    text.split(prefix).skip(1).filter_map(word)
}

#[test]
fn each_target_gets_its_back_end() {
    let arm = Request { arch: "aarch64".into(), ..linux() };
    let cpu_mac = Request { metal: false, ..macos(None) };
    for (request, gpu, blas, metal, cuda) in [
        (linux(), Gpu::None, "OpenBLAS", "OFF", "OFF"),
        (arm, Gpu::None, "OpenBLAS", "OFF", "OFF"),
        (cuda(), Gpu::Cuda, "OpenBLAS", "OFF", "ON"),
        (macos(None), Gpu::Metal, "Accelerate", "ON", "OFF"),
        (cpu_mac, Gpu::None, "Accelerate", "OFF", "OFF"),
    ] {
        let plan = Plan::new(&request).unwrap();
        assert_eq!((plan.gpu, plan.blas), (gpu, blas));
        assert_eq!(plan.libraries[..3], ["static=mlxshim", "static=mlxc", "static=mlx"]);
        assert_eq!(option(&request, "MLX_BUILD_METAL").unwrap(), metal);
        assert_eq!(option(&request, "MLX_BUILD_CUDA").unwrap(), cuda);
        let is_mac = request.os == "macos";
        assert_eq!([links(&request, "dylib=c++"), plan.needs_clang_runtime], [is_mac; 2]);
        assert_eq!(links(&request, "dylib=stdc++"), !is_mac);
    }
}

#[test]
fn a_prebuilt_mlx_is_linked_and_not_configured() {
    let plan = Plan::new(&Request { prebuilt: true, ..cuda() }).unwrap();
    assert!(plan.options.is_empty());
    assert_eq!(plan.libraries, ["static=mlxshim", "static=mlxc", "dylib=mlx", "dylib=stdc++"]);
    assert_eq!(plan.link_arguments(&["/p/lib".into()])[0], "-Wl,-rpath,/p/lib");
}

#[test]
fn a_prebuilt_mlx_of_an_untried_version_is_refused() {
    let check = |minor: u32, patch: u32| {
        plan::check_prebuilt(&format!(
            "#define MLX_VERSION_MAJOR 0\r\n#define MLX_VERSION_MINOR {minor}\r\n\
             #define MLX_VERSION_PATCH {patch}\r\n"
        ))
    };
    assert_eq!([check(32, 2), check(32, 5)], [Ok(()), Ok(())]);
    for (minor, patch) in [(32, 1), (32, 6), (33, 4)] {
        let message = check(minor, patch).unwrap_err();
        assert!(message.contains(&format!("holds MLX 0.{minor}.{patch}")), "{message}");
        assert!(message.contains("0.32.2, 0.32.3, 0.32.4, 0.32.5"), "{message}");
    }
}

#[test]
fn what_mlx_cannot_build_is_refused() {
    for (request, expected) in [
        (Request { arch: "x86_64".into(), ..macos(None) }, "Apple silicon"),
        (Request { os: "windows".into(), ..linux() }, "windows"),
        (Request { cuda: true, ..macos(None) }, "needs Linux"),
        (macos(Some("latest")), "latest"),
        (Request { metal_jit: Some("maybe".into()), ..macos(None) }, "ON or OFF"),
    ] {
        assert!(Plan::new(&request).unwrap_err().contains(expected));
    }
}

#[test]
fn mlx_reads_every_option_that_we_set() {
    let Some(text) = cmake(&["", "mlx/backend/cuda"]) else { return };
    for request in [linux(), cuda(), macos(None)] {
        for (name, _) in Plan::new(&request).unwrap().options {
            let forms =
                [format!("option({name} "), format!("DEFINED {name})"), format!("set({name} ")];
            assert!(forms.iter().any(|form| text.contains(form)), "MLX has no {name}");
        }
    }
}

#[test]
fn macos_links_every_framework_that_mlx_finds() {
    let Some(text) = cmake(&[""]) else { return };
    let frameworks: Vec<_> = (text.split("find_library(").skip(1))
        .filter_map(|call| call.split([' ', ')']).nth(1))
        .map(|name| format!("framework={name}"))
        .collect();
    let libraries = Plan::new(&macos(None)).unwrap().libraries;
    let linked = libraries.iter().filter(|library| library.starts_with("framework="));
    assert_eq!(linked.count(), frameworks.len());
    assert!(frameworks.iter().all(|framework| links(&macos(None), framework)), "{frameworks:?}");
}

#[test]
fn macos_versions_are_mlx_s() {
    let Some(text) = cmake(&["", "mlx/distributed/jaccl"]) else { return };
    let version_after = |prefix| text.split_once(prefix).unwrap().1.split(')').next().unwrap();
    let oldest = version_after("CMAKE_OSX_DEPLOYMENT_TARGET VERSION_LESS ");
    for asked in [None, Some("11.0")] {
        assert_eq!(option(&macos(asked), "CMAKE_OSX_DEPLOYMENT_TARGET").unwrap(), oldest);
    }
    let first_with_jaccl = version_after("CMAKE_OSX_DEPLOYMENT_TARGET VERSION_GREATER_EQUAL ");
    assert!(links(&macos(Some(first_with_jaccl)), "static=jaccl"));
    assert!(!links(&macos(Some("26")), "static=jaccl"));
}

#[test]
fn a_mac_builds_for_its_own_system_as_far_as_its_sdk_reaches() {
    for (asked, host, sdk, target, has_nax) in [
        (None, (26, 3), (26, 5), "26.3", true),
        (None, (26, 1), (26, 5), "26.1", false),
        (None, (26, 3), (15, 5), "15.5", false),
        (Some("14.0"), (26, 3), (26, 5), "14.0", false),
        (Some("26.2"), (15, 7), (26, 2), "26.2", true),
        (Some("26.2"), (26, 2), (26, 0), "26.2", false),
    ] {
        let request = Request { macos_host: Some(host), macos_sdk: Some(sdk), ..macos(asked) };
        assert_eq!(option(&request, "CMAKE_OSX_DEPLOYMENT_TARGET").unwrap(), target);
        assert_eq!(links(&request, "static=jaccl"), has_nax, "{request:?}");
        let plan = Plan::new(&request).unwrap();
        let nax = if has_nax { "with" } else { "without" };
        assert!(plan.description.contains(&format!("macOS {target}, {nax} NAX")), "{plan:?}");
        assert_eq!(plan.link_arguments(&[]), [format!("-mmacosx-version-min={target}")]);
    }
}

#[test]
fn metal_kernels_are_compiled_on_first_use_unless_switched() {
    for (asked, jit) in [(None, "ON"), (Some("OFF"), "OFF"), (Some("0"), "OFF"), (Some("1"), "ON")]
    {
        let request = Request { metal_jit: asked.map(str::to_owned), ..macos(None) };
        assert_eq!(option(&request, "MLX_METAL_JIT").unwrap(), jit);
    }
}

#[test]
fn cuda_links_every_library_that_mlx_does() {
    let Some(text) = cmake(&["mlx/backend/cuda"]) else { return };
    let targets: Vec<_> =
        words_after(&text, " CUDA::").chain(words_after(&text, " CUDNN::")).collect();
    assert!(targets.len() >= 5, "{targets:?}");
    for target in targets {
        let library = target.trim_end_matches("_driver").trim_end_matches("_all");
        assert!(links(&cuda(), &format!("dylib={library}")), "{target} is not linked");
    }
}
