//! CMake options and link lines, as a pure function of the target and the features.

const OLDEST_MACOS: (u32, u32) = (14, 0);
/// MLX builds JACCL, its RDMA back end, for this macOS and later.
const JACCL_MACOS: (u32, u32) = (26, 2);
/// The versions of MLX that mlx-c and the shim have been tested with as a shared library.
const PREBUILT_VERSIONS: [&str; 4] = ["0.32.2", "0.32.3", "0.32.4", "0.32.5"];

/// What Cargo and the user ask for.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub os: String,
    pub arch: String,
    pub metal: bool,
    pub cuda: bool,
    pub prebuilt: bool,
    pub macos_version: Option<String>,
    pub cuda_architectures: Option<String>,
}

/// The GPU back end that we compile.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gpu {
    None,
    Metal,
    Cuda,
}

/// How to compile and link for one request.
#[derive(Debug)]
pub struct Plan {
    pub gpu: Gpu,
    pub blas: &'static str,
    pub options: Vec<(&'static str, String)>,
    /// Values for `rustc-link-lib`, each before the libraries that it needs.
    pub libraries: Vec<&'static str>,
    pub needs_clang_runtime: bool,
    pub macos_version: Option<String>,
}

impl Plan {
    pub fn new(request: &Request) -> Result<Self, String> {
        let mut plan = Self {
            gpu: Gpu::None,
            blas: "that of the prebuilt MLX",
            options: Vec::new(),
            libraries: vec!["static=mlxshim", "static=mlxc"],
            needs_clang_runtime: false,
            macos_version: None,
        };
        plan.libraries.push(if request.prebuilt { "dylib=mlx" } else { "static=mlx" });
        match (request.os.as_str(), request.arch.as_str()) {
            ("linux", "x86_64" | "aarch64") => plan.add_linux(request),
            ("macos", "aarch64") => plan.add_macos(request)?,
            (os, arch) => {
                return Err(format!(
                    "{os} on {arch} is not supported; \
                     use Linux on x86-64 or arm64, or macOS on Apple silicon"
                ));
            }
        }
        if !request.prebuilt {
            plan.switch("MLX_BUILD_METAL", plan.gpu == Gpu::Metal);
            plan.switch("MLX_BUILD_CUDA", plan.gpu == Gpu::Cuda);
            for unused in ["MLX_BUILD_TESTS", "MLX_BUILD_EXAMPLES", "MLX_BUILD_GGUF"] {
                plan.switch(unused, false);
            }
        }
        Ok(plan)
    }

    fn add_linux(&mut self, request: &Request) {
        if !request.prebuilt {
            self.blas = "OpenBLAS";
            // The reference LAPACK exits the process on a bad argument.
            self.options.push(("BLA_VENDOR", "OpenBLAS".into()));
            self.libraries.extend(["dylib=openblas", "dylib=dl", "dylib=pthread"]);
        }
        if request.cuda && !request.prebuilt {
            self.gpu = Gpu::Cuda;
            if let Some(architectures) = &request.cuda_architectures {
                self.options.push(("MLX_CUDA_ARCHITECTURES", architectures.clone()));
            }
            self.libraries.extend([
                "dylib=cublasLt",
                "dylib=cufft",
                "dylib=cusolver",
                "dylib=nvrtc",
                "dylib=cuda",
                "dylib=cudnn",
                "dylib=cudart",
            ]);
        }
        self.libraries.push("dylib=stdc++");
    }

    fn add_macos(&mut self, request: &Request) -> Result<(), String> {
        if request.cuda {
            return Err("the `cuda` feature needs Linux".into());
        }
        let version = match &request.macos_version {
            Some(text) => parse_version(text)?.max(OLDEST_MACOS),
            None => OLDEST_MACOS,
        };
        let text = format!("{}.{}", version.0, version.1);
        self.options.push(("CMAKE_OSX_DEPLOYMENT_TARGET", text.clone()));
        self.macos_version = Some(text);
        if !request.prebuilt {
            self.blas = "Accelerate";
            self.libraries.push("framework=Accelerate");
        }
        if request.metal && !request.prebuilt {
            self.gpu = Gpu::Metal;
            // Most kernels are then compiled on first use, which makes mlx.metallib small enough
            // to embed in every binary.
            self.switch("MLX_METAL_JIT", true);
            self.libraries.extend(["framework=Metal", "framework=Foundation"]);
            self.libraries.push("framework=QuartzCore");
            if version >= JACCL_MACOS {
                self.libraries.push("static=jaccl");
            }
        }
        // rustc links with -nodefaultlibs, which leaves out what `__builtin_available` calls.
        self.needs_clang_runtime = true;
        self.libraries.extend(["dylib=c++", "static:-bundle=clang_rt.osx"]);
        Ok(())
    }

    fn switch(&mut self, option: &'static str, on: bool) {
        self.options.push((option, if on { "ON" } else { "OFF" }.into()));
    }

    /// The linker arguments of a program that uses the shared MLX in `folder`.
    pub fn prebuilt_link_arguments(&self, folder: &str) -> Vec<String> {
        let mut arguments = vec![format!("-Wl,-rpath,{folder}")];
        if self.macos_version.is_none() {
            // The CUDA libraries may exist only where the program runs.
            arguments.push("-Wl,--allow-shlib-undefined".into());
        }
        arguments
    }
}

/// Refuses a prebuilt MLX, given its `version.h`, unless it is known to work.
pub fn check_prebuilt(header: &str) -> Result<(), String> {
    let part = |name| {
        let start = format!("#define MLX_VERSION_{name} ");
        header.lines().find_map(|line| line.strip_prefix(&start)).unwrap_or("?").trim()
    };
    let version = ["MAJOR", "MINOR", "PATCH"].map(part).join(".");
    if PREBUILT_VERSIONS.contains(&version.as_str()) {
        return Ok(());
    }
    let known = PREBUILT_VERSIONS.join(", ");
    Err(format!("MLX_PREFIX holds MLX {version}, but the versions that work are {known}"))
}

fn parse_version(text: &str) -> Result<(u32, u32), String> {
    let mut parts = text.split('.').map(str::parse);
    match (parts.next(), parts.next().unwrap_or(Ok(0))) {
        (Some(Ok(major)), Ok(minor)) => Ok((major, minor)),
        _ => Err(format!("MACOSX_DEPLOYMENT_TARGET is `{text}`, which is not a version")),
    }
}
