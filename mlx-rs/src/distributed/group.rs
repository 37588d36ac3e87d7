//! Joining and splitting groups of processes.

use std::{fmt, ptr};

use parking_lot::Mutex;

use super::launch::Backend;
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::ffi::distributed::{self as ffi, GroupHandle};
use crate::options::options;
use crate::stream::Stream;
use crate::tree::{Tree, Visitor, VisitorMut};

/// The processes that take part in a collective. It lasts until the program ends.
///
/// As a field of a [`Tree`] it is a constant.
#[derive(Clone)]
pub struct Group(pub(super) Option<&'static Peers>);

/// A group of more than one. It is never freed, because MPI would have all its ranks do that at once.
pub(super) struct Peers {
    pub(super) handle: GroupHandle,
    pub(super) backend: Backend,
    /// Shared by every group, because no back end can do two things at a time.
    pub(super) stream: Stream,
    rank: i32,
    size: i32,
}

options! {
    /// Options of [`init`]. A [`Backend`] converts to this.
    pub struct InitOptions {
        /// Uses this back end or none. The default is that of the launcher.
        backend: Backend,
        /// Makes it an error for the process to be alone.
        strict: bool = false,
    }
}

impl From<Backend> for InitOptions {
    fn from(backend: Backend) -> Self {
        Self::new().backend(backend)
    }
}

options! {
    /// Options of [`Group::split`].
    pub struct SplitOptions {
        /// Orders the ranks of each new group, lowest first. The default is the present rank.
        key: i32,
    }
}

/// Connects to the other processes that were launched with this one, and returns the group of them
/// all. Later calls return the same group.
///
/// It waits for the others to call it too. After it, on Linux, a process that exits with a non-zero
/// status does so without finishing its pending work, in which the others may never join.
pub fn init(options: impl Into<InitOptions>) -> Result<Group> {
    static WORLD: Mutex<Option<Group>> = Mutex::new(None);
    let InitOptions { backend, strict } = options.into();
    let mut known = WORLD.lock();
    let world = match known.clone() {
        Some(world) => world,
        None => join(backend).map_err(|error| error.context("distributed::init"))?,
    };
    if let Some(joined) = world.backend() {
        let asked = backend.unwrap_or(joined);
        ensure!(asked == joined, "distributed::init: already connected over {joined}, not {asked}");
        *known = Some(world.clone());
    }
    ensure!(
        !strict || world.size() > 1,
        "distributed::init: this process is alone; start it with mlx.launch or mpirun"
    );
    Ok(world)
}

fn join(only: Option<Backend>) -> Result<Group> {
    for &backend in Backend::ALL.iter().filter(|&&backend| only.is_none_or(|only| only == backend))
    {
        if !backend.has_peers()? {
            continue;
        }
        backend.require()?;
        let device = if backend == Backend::Nccl { Device::gpu()? } else { Device::cpu() };
        let stream = Stream::new(device)?;
        // Only MPI itself knows how many processes a launcher other than `mpirun` has started.
        let handle = ffi::init(backend != Backend::Mpi, backend.name())?;
        if backend == Backend::Mpi {
            ffi::finalize_mpi_at_exit();
        }
        ffi::exit_at_once_on_failure()?;
        return Group::keep(handle, backend, stream);
    }
    Ok(Group::alone())
}

impl Group {
    /// A group of this process alone.
    pub const fn alone() -> Self {
        Self(None)
    }

    /// This process's number in the group, from zero.
    pub fn rank(&self) -> i32 {
        self.0.map_or(0, |peers| peers.rank)
    }

    /// The number of processes.
    pub fn size(&self) -> i32 {
        self.0.map_or(1, |peers| peers.size)
    }

    /// How the group communicates, or `None` for a group of one.
    pub fn backend(&self) -> Option<Backend> {
        self.0.map(|peers| peers.backend)
    }

    /// Divides the group, and returns the ranks that gave the same `color` as this one.
    ///
    /// It waits for every rank to call it. The ring and JACCL cannot be split.
    pub fn split(&self, color: i32, options: impl Into<SplitOptions>) -> Result<Self> {
        let key = options.into().key.unwrap_or(self.rank());
        ensure!(color >= 0 && key >= 0, "split: the color {color} or the key {key} is negative");
        let Some(peers) = self.0 else { return Ok(Self::alone()) };
        // The back end takes one call at a time.
        let handle = peers.stream.while_idle(|| ffi::split(&peers.handle, color, key))?;
        Self::keep(handle, peers.backend, peers.stream.clone())
    }

    fn keep(handle: GroupHandle, backend: Backend, stream: Stream) -> Result<Self> {
        let (rank, size) = (ffi::rank(&handle)?, ffi::size(&handle)?);
        let peers = Box::leak(Box::new(Peers { handle, backend, stream, rank, size }));
        Ok(Self((size > 1).then_some(peers)))
    }

    fn address(&self) -> *const Peers {
        self.0.map_or(ptr::null(), ptr::from_ref)
    }
}

impl PartialEq for Group {
    fn eq(&self, other: &Self) -> bool {
        self.address() == other.address()
    }
}

impl Eq for Group {}

impl Tree for Group {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.constant(&self.address());
    }

    fn visit_mut(&mut self, _: &mut VisitorMut<'_>) {}
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let backend = self.backend().map_or("alone", Backend::name);
        write!(f, "Group(rank {} of {}, {backend})", self.rank(), self.size())
    }
}
