//! Launches a chain of kernels: one at a time, or as a CUDA graph once the chain has come again.
//!
//! A step of decoding differs from the last in a few arguments, so its graph needs few changes.

use std::ptr;

use parking_lot::Mutex;

use super::library::{Handle, KernelNode, LaunchConfig, Owned, call, library};
use crate::error::Result;

const MAX_CHAINS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Geometry {
    pub grid: [u32; 3],
    pub threads: u32,
    pub shared_bytes: u32,
}

/// A kernel, with all that it is launched with.
pub(super) struct Launch<'a> {
    pub function: Handle,
    pub geometry: Geometry,
    /// Whether it may start before the last has ended. It then waits for that itself.
    pub overlaps: bool,
    pub arguments: &'a [u64],
}

struct Chain {
    stream: Handle,
    kernels: Vec<(Handle, bool)>,
    graph: Option<Graph>,
}

struct Graph {
    executable: Owned,
    /// Each with what it was last given.
    nodes: Vec<(Handle, Geometry, Vec<u64>)>,
    /// The nodes belong to it.
    _template: Owned,
}

/// The one that was used last is at the end.
static CHAINS: Mutex<Vec<Chain>> = Mutex::new(Vec::new());

impl Launch<'_> {
    /// # Safety
    /// The arguments are the kernel's, which is sound with them, on the current GPU.
    pub unsafe fn start(&self, stream: Handle) -> Result<()> {
        const PROGRAMMATIC_STREAM_SERIALIZATION: [u64; 9] = [6, 1, 0, 0, 0, 0, 0, 0, 0];
        let Geometry { grid, threads, shared_bytes } = self.geometry;
        let config = LaunchConfig {
            grid,
            block: [threads, 1, 1],
            shared_bytes,
            stream,
            attributes: &PROGRAMMATIC_STREAM_SERIALIZATION,
            attribute_count: self.overlaps.into(),
        };
        let arguments = self.arguments.as_ptr();
        // SAFETY: the driver copies the arguments, and the caller answers for the rest.
        unsafe { call!(cuLaunchKernelEx(&config, self.function, &arguments, ptr::null())) }
    }

    fn with_node<R>(&self, body: impl FnOnce(&KernelNode) -> R) -> R {
        let (Geometry { grid, threads, shared_bytes }, function) = (self.geometry, self.function);
        let (block, arguments) = ([threads, 1, 1], &self.arguments.as_ptr());
        body(&KernelNode { function, grid, block, shared_bytes, arguments, unused: [0; 3] })
    }
}

/// # Safety
/// As for [`Launch::start`].
pub(super) unsafe fn start_chain(launches: &[Launch<'_>], stream: Handle) -> Result<()> {
    let kernels: Vec<_> = launches.iter().map(|it| (it.function, it.overlaps)).collect();
    let mut chains = CHAINS.lock();
    let known = chains.iter().position(|chain| chain.stream == stream && chain.kernels == kernels);
    let graph = match known.map(|index| chains.remove(index).graph) {
        None => None,
        Some(None) => Some(Graph::new(launches)?),
        Some(Some(graph)) => Some(graph.updated(launches)?),
    };
    // SAFETY: the caller answers for the launches, and the graph has just been given them.
    unsafe {
        match &graph {
            Some(graph) => call!(cuGraphLaunch(graph.executable.0, stream))?,
            None => launches.iter().try_for_each(|launch| launch.start(stream))?,
        }
    }
    if chains.len() == MAX_CHAINS {
        // The driver frees a graph that is running when it ends.
        chains.remove(0);
    }
    chains.push(Chain { stream, kernels, graph });
    Ok(())
}

impl Graph {
    fn new(launches: &[Launch<'_>]) -> Result<Self> {
        const PROGRAMMATIC_EDGE: [u8; 8] = [1, 0, 1, 0, 0, 0, 0, 0];
        let (found, mut nodes) = (library()?, Vec::<(Handle, _, _)>::new());
        // SAFETY: nothing runs yet. Each handle is the driver's own, and it copies the arguments.
        unsafe {
            let template = Owned::new(found.cuGraphDestroy, |new| call!(cuGraphCreate(new, 0)))?;
            for launch in launches {
                let mut node = Handle::NULL;
                launch.with_node(|kernel| {
                    call!(cuGraphAddKernelNode_v2(&mut node, template.0, ptr::null(), 0, kernel))
                })?;
                if let Some((last, ..)) = nodes.last() {
                    let edge = if launch.overlaps { PROGRAMMATIC_EDGE } else { [0; 8] };
                    call!(cuGraphAddDependencies_v2(template.0, last, &node, &edge, 1))?;
                }
                nodes.push((node, launch.geometry, launch.arguments.to_vec()));
            }
            let executable = Owned::new(found.cuGraphExecDestroy, |new| {
                call!(cuGraphInstantiateWithFlags(new, template.0, 0))
            })?;
            Ok(Self { executable, nodes, _template: template })
        }
    }

    fn updated(mut self, launches: &[Launch<'_>]) -> Result<Self> {
        for ((node, geometry, arguments), launch) in self.nodes.iter_mut().zip(launches) {
            if *geometry != launch.geometry || arguments != launch.arguments {
                // SAFETY: the node is this graph's. A run that has been queued keeps its arguments.
                launch.with_node(|kernel| unsafe {
                    call!(cuGraphExecKernelNodeSetParams_v2(self.executable.0, *node, kernel))
                })?;
                *geometry = launch.geometry;
                launch.arguments.clone_into(arguments);
            }
        }
        Ok(self)
    }
}
