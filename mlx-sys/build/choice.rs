//! Chooses between MLX's source and Apple's wheels, as a pure function of what the machine has.

use super::plan::{NAX_MACOS, OLDEST_MACOS, Request, Version, version};

/// The oldest driver for each of Apple's CUDA wheels, newest first.
const WHEEL_DRIVERS: [(u32, Wheel); 2] = [(580, Wheel::Cuda13), (550, Wheel::Cuda12)];
const OLDEST_COMPUTE_CAPABILITY: Version = (7, 5);
const WHEEL_GLIBC: Version = (2, 35);

/// The values of `MLX_RS_BUILD`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Source,
    Wheel,
    Auto,
}

impl Mode {
    pub fn new(variable: Option<&str>, has_auto_gpu_feature: bool) -> Result<Self, String> {
        match variable {
            None if has_auto_gpu_feature => Ok(Self::Auto),
            None | Some("source") => Ok(Self::Source),
            Some("wheel") => Ok(Self::Wheel),
            Some("auto") => Ok(Self::Auto),
            Some(other) => Err(format!("MLX_RS_BUILD is `{other}`; use auto, source or wheel")),
        }
    }
}

/// NVIDIA's driver, and the compute capabilities of its GPUs from the lowest.
#[derive(Clone, Debug, PartialEq)]
pub struct Nvidia {
    pub driver: u32,
    pub capabilities: Vec<Version>,
}

impl Nvidia {
    /// Reads what `nvidia-smi --query-gpu=driver_version,compute_cap` prints.
    pub fn parse(table: &str) -> Option<Self> {
        let row = |line: &str| {
            let (driver, capability) = line.split_once(',')?;
            Some((version(driver)?.0, version(capability)?))
        };
        let (drivers, mut capabilities): (Vec<_>, Vec<_>) = table.lines().filter_map(row).unzip();
        capabilities.sort();
        capabilities.dedup();
        Some(Self { driver: *drivers.first()?, capabilities })
    }

    /// A value for `MLX_CUDA_ARCHITECTURES`. From Hopper on, MLX wants each chip's own instructions.
    pub fn architectures(&self) -> String {
        let name = |&(major, minor): &Version| {
            format!("{major}{minor}{}", if major >= 9 { "a" } else { "" })
        };
        Vec::from_iter(self.capabilities.iter().map(name)).join(";")
    }

    fn wheel(&self) -> Option<Wheel> {
        WHEEL_DRIVERS.iter().find(|(oldest, _)| self.driver >= *oldest).map(|&(_, wheel)| wheel)
    }
}

/// What the machine that runs the program has.
#[derive(Clone, Debug, Default)]
pub struct Machine {
    pub nvidia: Option<Nvidia>,
    pub glibc: Option<Version>,
    /// Why MLX's back end for this machine's GPU cannot be compiled here, if it cannot.
    pub obstacle: Option<String>,
}

/// A list of packages in `vendor/wheels`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wheel {
    Cpu,
    Cuda12,
    Cuda13,
    /// For this macOS and later.
    Metal(Version),
}

impl Wheel {
    pub fn list(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda12 => "cuda12",
            Self::Cuda13 => "cuda13",
            Self::Metal(_) => "metal",
        }
    }

    /// The tags that pip may accept, the best first.
    pub fn platforms(self, arch: &str) -> Vec<String> {
        if let Self::Metal((major, _)) = self {
            return vec![format!("macosx_{major}_0_arm64")];
        }
        let numbered = (5..=WHEEL_GLIBC.1).rev().map(|minor| format!("manylinux_2_{minor}_{arch}"));
        numbered.chain([format!("manylinux2014_{arch}")]).collect()
    }

    fn metal(request: &Request) -> Self {
        let asked = request.macos_version.as_deref().and_then(version);
        let macos = asked.or(request.macos_host).unwrap_or_default();
        // The wheel that is tagged 26.0 needs 26.2.
        let newest = [NAX_MACOS, (15, 0)].into_iter().find(|&oldest| macos >= oldest);
        Self::Metal(newest.unwrap_or(OLDEST_MACOS))
    }

    fn name(self) -> String {
        match self {
            Self::Cpu => "Apple's CPU wheel".into(),
            Self::Cuda12 => "Apple's CUDA 12 wheel".into(),
            Self::Cuda13 => "Apple's CUDA 13 wheel".into(),
            Self::Metal(macos @ (major, minor)) => {
                let nax = if macos >= NAX_MACOS { "with" } else { "without" };
                format!("Apple's Metal wheel for macOS {major}.{minor}, {nax} NAX kernels")
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Build {
    /// What the features and the `MLX_*` paths ask for.
    AsAsked,
    /// The source, as if the `cuda` feature were on.
    Cuda,
    Wheel(Wheel),
}

/// A build, and the reason for it unless the user asked for it.
#[derive(Debug, PartialEq)]
pub struct Choice {
    pub build: Build,
    pub reason: Option<String>,
}

impl Choice {
    pub const AS_ASKED: Self = Self { build: Build::AsAsked, reason: None };

    pub fn new(mode: Mode, request: &Request, machine: &Machine) -> Self {
        let is_mac = request.os == "macos";
        match mode {
            Mode::Source => Self::AS_ASKED,
            Mode::Wheel => {
                let wheel = match machine.nvidia.as_ref().and_then(Nvidia::wheel) {
                    _ if is_mac => Wheel::metal(request),
                    Some(wheel) => wheel,
                    None if request.cuda => Wheel::Cuda13,
                    None => Wheel::Cpu,
                };
                Self { build: Build::Wheel(wheel), reason: None }
            }
            Mode::Auto if is_mac => match &machine.obstacle {
                Some(obstacle) if request.metal => {
                    Self::because(Build::Wheel(Wheel::metal(request)), obstacle)
                }
                _ => Self::AS_ASKED,
            },
            Mode::Auto => match &machine.nvidia {
                Some(nvidia) if !request.cuda => Self::for_nvidia(nvidia, machine),
                _ => Self::AS_ASKED,
            },
        }
    }

    fn for_nvidia(nvidia: &Nvidia, machine: &Machine) -> Self {
        let cpu = |reason: String| Self::because(Build::AsAsked, &reason);
        if nvidia.capabilities.iter().all(|&gpu| gpu < OLDEST_COMPUTE_CAPABILITY) {
            return cpu("MLX needs an NVIDIA GPU of compute capability 7.5 or later".into());
        }
        let Some(obstacle) = &machine.obstacle else {
            return Self::because(Build::Cuda, "this machine has an NVIDIA GPU and its toolkit");
        };
        match nvidia.wheel() {
            None => {
                cpu(format!("{obstacle}, and Apple's wheels need NVIDIA's driver 550 or later"))
            }
            Some(_) if machine.glibc < Some(WHEEL_GLIBC) => {
                cpu(format!("{obstacle}, and Apple's wheels need glibc 2.35 or later"))
            }
            Some(wheel) => Self::because(Build::Wheel(wheel), obstacle),
        }
    }

    fn because(build: Build, reason: &str) -> Self {
        Self { build, reason: Some(reason.into()) }
    }

    /// What was chosen and why. `compiled` describes a build that is not a wheel.
    pub fn describe(&self, compiled: &str) -> String {
        let what =
            if let Build::Wheel(wheel) = self.build { wheel.name() } else { compiled.into() };
        match &self.reason {
            Some(reason) => format!("{what}, because {reason}"),
            None => what,
        }
    }

    /// How to get another build.
    pub fn alternative(&self) -> &'static str {
        match self.build {
            Build::AsAsked => "MLX_RS_BUILD=wheel downloads Apple's build instead",
            Build::Cuda => {
                "MLX_RS_BUILD=wheel downloads Apple's build; =source is for the CPU alone"
            }
            Build::Wheel(Wheel::Cuda12 | Wheel::Cuda13) => {
                "MLX_RS_BUILD=source compiles for the CPU, and with the `cuda` feature for the GPU"
            }
            Build::Wheel(_) => "MLX_RS_BUILD=source compiles MLX instead",
        }
    }
}
