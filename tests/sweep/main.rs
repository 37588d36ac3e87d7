//! Calls every safe operation, and its transforms, with awkward arguments. A signal, a panic or a
//! hang is a failure, and so is a transform's error that the manual does not list.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `SWEEP_CALLS` | How many calls to make |
//! | `SWEEP_FIRST` | The number of the first call, which is also its seed |
//! | `SWEEP_ONLY` | Only the operations whose names contain this |
//! | `SWEEP_WRAPPER` | A command to run each batch under, such as `valgrind -q --error-exitcode=9` |
//!
//! Valgrind spends seconds on each stack that `compile` maps. To avoid that, run one batch under
//! it directly, with `MLX_RS_TEST_CHILD=1 RUST_MIN_STACK=500000000` and `ulimit -v 4200000`.

#[path = "../support/mod.rs"]
mod support;

mod arguments;
mod arrays;
mod call;
mod numerics;
mod products;
mod refusals;

use std::collections::BTreeSet;
use std::ops::Range;
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use call::Op;
use refusals::Refusal;

const DEFAULT_CALLS: u64 = 60_000;
const BATCH: u64 = 2_000;
const BATCH_PATIENCE: Duration = Duration::from_secs(1_800);
const WORKERS: u64 = 2;

fn table() -> Vec<Op> {
    let only = env::var("SWEEP_ONLY").unwrap_or_default();
    let all = [arrays::table(), numerics::table(), products::table()];
    all.into_iter().flatten().filter(|op| op.name.contains(&only)).collect()
}

#[test]
fn no_call_crashes_or_hangs() {
    let first = setting("SWEEP_FIRST").unwrap_or(0);
    let calls = first..first + setting("SWEEP_CALLS").unwrap_or(DEFAULT_CALLS);
    let table = table();
    if support::is_child() {
        return call::run_batch(&table, calls);
    }

    // Some of the awkward sizes are beyond the children's cap on memory.
    if !support::survives_exhaustion() {
        return;
    }
    let this_test = support::this_test();
    let batches: Vec<_> = calls.clone().step_by(BATCH as usize).collect();
    let reports: Vec<Report> = thread::scope(|scope| {
        let work = |worker: u64| {
            let own = batches.iter().skip(worker as usize).step_by(WORKERS as usize);
            let run = |&start: &u64| supervise(&this_test, start..calls.end.min(start + BATCH));
            scope.spawn(move || own.map(run).collect::<Vec<_>>())
        };
        let workers: Vec<_> = (0..WORKERS).map(work).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });

    let failures: Vec<_> = reports.iter().flat_map(|report| report.failures.clone()).collect();
    assert!(failures.is_empty(), "{} calls failed:\n{}", failures.len(), failures.join("\n"));
    let computed: Vec<_> = reports.iter().flat_map(|report| &report.computed).collect();
    let derivatives: usize = reports.iter().map(|report| report.derivatives).sum();
    println!(
        "{} calls of {} operations: {} gave values, and so did {derivatives} of their transforms",
        calls.end - calls.start,
        table.len(),
        computed.len(),
    );
    let refused: Vec<_> = reports.iter().flat_map(|report| &report.refused).collect();
    refusals::assert_listed(&refused);
    if calls.end - calls.start >= DEFAULT_CALLS && env::var_os("SWEEP_ONLY").is_none() {
        refusals::assert_all_occur(&refused);
        let computed: BTreeSet<_> = computed.into_iter().map(String::as_str).collect();
        let idle: Vec<_> =
            table.iter().map(|op| op.name).filter(|n| !computed.contains(n)).collect();
        assert!(idle.is_empty(), "these never got past their argument checks: {idle:?}");
        assert!(derivatives > 0);
    }
}

#[derive(Default)]
struct Report {
    /// The operation's name, for each call that gave a value.
    computed: Vec<String>,
    derivatives: usize,
    refused: Vec<Refusal>,
    failures: Vec<String>,
}

/// Runs a batch in a child process, and after a failure goes on from the next call.
fn supervise(this_test: &Command, mut calls: Range<u64>) -> Report {
    let mut report = Report::default();
    while !calls.is_empty() {
        let (status, log) =
            support::run_with_deadline(&mut child(this_test, &calls), BATCH_PATIENCE);
        let computed = log.lines().filter_map(|line| line.strip_prefix(call::COMPUTED));
        report.computed.extend(computed.map(String::from));
        report.refused.extend(log.lines().filter_map(Refusal::parse));
        report.derivatives += log.matches(call::TRANSFORMED).count();
        if status.success() && log.contains("1 passed") {
            break;
        }
        let (_, last) = log.rsplit_once(call::STARTED).unwrap_or_else(|| panic!("{status}\n{log}"));
        report.failures.push(format!("{status} in call {}", last.trim_end()));
        calls.start = last.split_whitespace().next().unwrap().parse::<u64>().unwrap() + 1;
    }
    report
}

fn child(this_test: &Command, calls: &Range<u64>) -> Command {
    let wrapper = env::var("SWEEP_WRAPPER").unwrap_or_default();
    let script =
        format!("ulimit -c 0; ulimit -v {}; exec {wrapper} \"$@\"", call::MEMORY_CAP / 1024);
    let mut command = Command::new("sh");
    command.args(["-c", &script, "sh"]).arg(this_test.get_program()).args(this_test.get_args());
    command.envs(this_test.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.env("SWEEP_FIRST", calls.start.to_string());
    command.env("SWEEP_CALLS", (calls.end - calls.start).to_string());
    // Each thread's heap and BLAS buffer would count against the cap.
    command.env("MALLOC_ARENA_MAX", "1").env("OPENBLAS_NUM_THREADS", "1");
    command
}

fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|value| value.parse().expect(name))
}
