//! What a launcher has said, through the environment, about the other processes.

use std::path::Path;
use std::{env, fmt, fs};

use crate::backend::has_cuda;
use crate::error::{Error, ErrorKind, Result, ensure, invalid};
use crate::ffi::distributed as ffi;

/// How the ranks exchange data. It prints as MLX's lower-case name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// TCP connections from each rank to the next. It needs no other software.
    Ring,
    /// Open MPI, whose library is loaded when the program runs.
    Mpi,
    /// NVIDIA's library, between CUDA devices.
    Nccl,
    /// RDMA over Thunderbolt, between Macs.
    Jaccl,
}

impl Backend {
    /// Every back end, in the order that [`init`](super::init) looks for their launchers.
    pub const ALL: &[Self] = &[Self::Nccl, Self::Ring, Self::Mpi, Self::Jaccl];

    /// Whether this build and machine can use the back end.
    pub fn is_available(self) -> bool {
        if self == Self::Mpi {
            ffi::find_homebrews_mpi();
        }
        ffi::is_available(self.name()).unwrap_or(false) && (self != Self::Nccl || has_cuda())
    }

    /// MLX's name for the back end.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Ring => "ring",
            Self::Mpi => "mpi",
            Self::Nccl => "nccl",
            Self::Jaccl => "jaccl",
        }
    }

    /// Whether this process was launched with others over this back end.
    ///
    /// MLX's own search starts MPI in every program, and leaves each rank to work alone if the
    /// launcher's back end is missing.
    pub(super) fn has_peers(self) -> Result<bool> {
        let is_set = |name| env::var_os(name).is_some();
        Ok(match self {
            Self::Ring => match env::var_os("MLX_HOSTFILE") {
                Some(hostfile) => ring_size(hostfile.as_ref())? > 1,
                None => false,
            },
            Self::Mpi => match env::var_os("OMPI_COMM_WORLD_SIZE") {
                Some(size) => size != "1",
                None => is_set("PMIX_RANK"),
            },
            Self::Nccl => is_set("NCCL_HOST_IP"),
            Self::Jaccl => is_set("MLX_IBV_DEVICES") || is_set("JACCL_IBV_DEVICES"),
        })
    }

    pub(super) fn require(self) -> Result<()> {
        if self.is_available() {
            return Ok(());
        }
        let remedy = match self {
            Self::Mpi => "; install Open MPI, or set MLX_MPI_LIBNAME to the path of its library",
            _ => "",
        };
        let message = format!("this program was launched over {self}, which is missing{remedy}");
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Checks the host file and `MLX_RANK`, which MLX uses as an index as it is.
fn ring_size(hostfile: &Path) -> Result<usize> {
    let size = count_hosts(hostfile).map_err(|error| error.context(hostfile.display()))?;
    let rank =
        env::var("MLX_RANK").map_err(|_| invalid!("MLX_HOSTFILE is set, but not MLX_RANK"))?;
    let is_member = rank.trim().parse().is_ok_and(|rank: usize| rank < size);
    ensure!(is_member, "MLX_RANK is {rank:?}, but {} has {size} ranks", hostfile.display());
    Ok(size)
}

fn count_hosts(hostfile: &Path) -> Result<usize> {
    let text = fs::read_to_string(hostfile)?;
    let text = text.trim_start_matches('\u{feff}').trim();
    // This is what `mlx.launch` writes for a single process.
    if text.is_empty() {
        return Ok(1);
    }
    let unfit = |why: &dyn fmt::Display| {
        let expected = r#"expected a list of addresses for each rank, as [["ip:port"], ...]"#;
        Error::new(ErrorKind::InvalidFile, format_args!("{expected}: {why}"))
    };
    let hosts: Vec<Vec<String>> = serde_json::from_str(text).map_err(|error| unfit(&error))?;
    let links = hosts.first().map_or(0, Vec::len);
    if links == 0 || hosts.iter().any(|addresses| addresses.len() != links) {
        return Err(unfit(&"every rank needs the same number of them, and at least one"));
    }
    let mut addresses = hosts.concat();
    addresses.sort();
    // MLX lets several ranks listen on one port, and they would join in the wrong order.
    match addresses.windows(2).find(|pair| pair[0] == pair[1]) {
        Some(repeated) => Err(unfit(&format_args!("{:?} is listed twice", repeated[0]))),
        None => Ok(hosts.len()),
    }
}
