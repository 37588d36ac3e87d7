//! Helpers that several test binaries share.

#![allow(dead_code)]

use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

const CHILD_MARKER: &str = "MLX_RS_TEST_CHILD";

/// The path of a file below `tests/data`.
pub fn data(name: &str) -> PathBuf {
    let root =
        Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().map(|root| root.join("tests/data"));
    // The second choice serves a test binary that has been copied to another machine.
    root.chain([PathBuf::from("tests/data")])
        .find(|root| root.is_dir())
        .unwrap_or_default()
        .join(name)
}

/// Says that the current test cannot run here. It bypasses the capture of a passing test's output.
pub fn skip(reason: &str) {
    let _ = writeln!(std::io::stderr(), "SKIPPED {}: {reason}", test_name());
}

/// The first GPU, or `None` after saying that the test is skipped.
pub fn gpu() -> Option<mlx_rs::Device> {
    mlx_rs::Device::gpu().inspect_err(|error| skip_without_gpu(&error.to_string())).ok()
}

/// [`skip`] for a test that needs a GPU. With `MLX_RS_REQUIRE_GPU` set, the test fails instead.
pub fn skip_without_gpu(reason: &str) {
    assert!(env::var_os("MLX_RS_REQUIRE_GPU").is_none(), "MLX_RS_REQUIRE_GPU is set: {reason}");
    skip(reason);
}

/// Whether the linked MLX is at least this version. If not, it says that the test is skipped.
pub fn has_mlx(version: &str) -> bool {
    let parts =
        |text: &str| Vec::from_iter(text.split('.').map_while(|part| part.parse::<u32>().ok()));
    let is_recent = parts(&mlx_rs::backend::mlx_version().unwrap()) >= parts(version);
    if !is_recent {
        skip(&format!("it needs MLX {version}"));
    }
    is_recent
}

/// Whether MLX has our patches. If not, it says that the test is skipped, because of `fault`.
pub fn has_patches(fault: &str) -> bool {
    let is_patched = mlx_rs::backend::source() != mlx_rs::backend::Source::Prebuilt;
    if !is_patched {
        skip(&format!("a prebuilt MLX {fault}"));
    }
    is_patched
}

/// Whether a test may ask for more memory than there is. If not, it says that the test is skipped.
pub fn survives_exhaustion() -> bool {
    if mlx_rs::backend::has_cuda() {
        skip("asking CUDA for more managed memory than there is can hang the GPU");
        return false;
    }
    mlx_rs::backend::has_metal() || has_patches("does not report a failed allocation on the CPU")
}

/// Asserts that `result` is an error whose message contains each of `fragments`.
#[track_caller]
pub fn assert_error<T>(result: mlx_rs::Result<T>, fragments: &[&str]) {
    let Err(error) = result else { panic!("expected an error that mentions {fragments:?}") };
    let message = error.to_string();
    for fragment in fragments {
        assert!(message.contains(fragment), "{message:?} does not mention {fragment:?}");
    }
}

/// Does not compile unless each type has all of the traits: `assert_traits! { [Send + Sync] A, B, }`.
#[allow(unused_macros)]
macro_rules! assert_traits {
    ([$($traits:tt)+] $($type:ty,)+) => {
        const _: () = {
            const fn check<T: $($traits)+>() {}
            $(check::<$type>();)+
        };
    };
}

#[allow(unused_imports)]
pub(crate) use assert_traits;

/// Whether this process was started by [`this_test`].
pub fn is_child() -> bool {
    env::var_os(CHILD_MARKER).is_some()
}

/// A command that runs the current test, and no other, in a new process.
pub fn this_test() -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([&test_name(), "--exact", "--nocapture", "--test-threads=2"]);
    command.env(CHILD_MARKER, "1");
    command
}

/// Runs `command` and returns its status and output. It is killed, as hung, after `patience`.
pub fn run_with_deadline(command: &mut Command, patience: Duration) -> (ExitStatus, String) {
    let mut log = tempfile::tempfile().unwrap();
    let sink = || Stdio::from(log.try_clone().unwrap());
    let mut child = command.stdin(Stdio::null()).stdout(sink()).stderr(sink()).spawn().unwrap();
    let deadline = Instant::now() + patience;
    while child.try_wait().unwrap().is_none() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(5));
    }
    let _ = child.kill();
    let status = child.wait().unwrap();
    let mut output = Vec::new();
    std::io::Seek::rewind(&mut log).and_then(|()| log.read_to_end(&mut output)).unwrap();
    (status, String::from_utf8_lossy(&output).into_owned())
}

/// Runs `body` in a process of its own, for a test of process-wide state.
pub fn isolated(body: impl FnOnce() -> anyhow::Result<()>) {
    isolated_with(&mut this_test(), body);
}

/// [`isolated`], with a [`this_test`] command whose environment the caller has adjusted.
pub fn isolated_with(command: &mut Command, body: impl FnOnce() -> anyhow::Result<()>) {
    if is_child() {
        return body().unwrap();
    }
    let (status, output) = run_with_deadline(command, Duration::from_secs(600));
    assert!(status.success() && output.contains("1 passed"), "{status}\n{output}");
    for line in output.lines().filter(|line| line.contains("SKIPPED")) {
        let _ = writeln!(std::io::stderr(), "{line}");
    }
}

/// The memory that this process has in use, on Linux.
pub fn resident_bytes() -> Option<u64> {
    process_size("VmRSS:")
}

/// The address space that this process has mapped, on Linux.
pub fn mapped_bytes() -> Option<u64> {
    process_size("VmSize:")
}

fn process_size(label: &str) -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    Some(status.split_once(label)?.1.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

/// The test harness names each test's thread after it.
fn test_name() -> String {
    thread::current().name().unwrap_or_default().to_owned()
}
