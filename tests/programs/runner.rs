//! Checks a range of seeded programs in child processes, and reports the failures, shrunk.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{Display, Write};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, thread};

use crate::child::{self, Job, Launcher, Lineage};
use crate::support;

/// A sweep starts no more batches after this many failures.
const MAX_FAILURES: usize = 5_000;
const DEFAULT_SHRUNK: u64 = 30;
const MAX_SHRINK_TIME: Duration = Duration::from_secs(15);
const MAX_LISTED: usize = 5;

/// A random test case. Only `check` and `check_all` may call the library: the rest also run in the
/// parent, which must not crash, and must give the same answers in every process.
pub trait Program: Clone + Display {
    /// How many programs `check_all` gets at once.
    const GROUP: u64 = 1;

    fn generate(rng: &mut fastrand::Rng) -> Self;

    fn check(&self) -> Result<(), String>;

    /// One verdict for each program.
    fn check_all(programs: &[Self]) -> Vec<Result<(), String>> {
        programs.iter().map(Self::check).collect()
    }

    /// Programs that are strictly simpler, the boldest first. Any that is invalid must pass.
    fn simpler(&self) -> Vec<Self>;

    /// The names of its operations. They count as coverage, and tell kinds of failure apart.
    fn operations(&self) -> Vec<&'static str>;

    /// Whatever else counts as coverage, such as a dtype.
    fn tags(&self) -> Vec<&'static str> {
        Vec::new()
    }
}

pub struct Sweep {
    /// The variable that overrides `default_count`.
    pub count_variable: &'static str,
    pub default_count: u64,
    /// How many programs one child process checks.
    pub batch: u64,
    /// How long one group may take before it counts as hung.
    pub timeout: Duration,
    /// Extra variables for the children.
    pub environment: &'static [(&'static str, &'static str)],
    /// Runs in each child before its first program.
    pub prepare: fn(),
    /// Operations and tags that must occur in a run of at least `default_count` programs.
    pub required: Vec<&'static str>,
}

#[derive(Default)]
struct Report {
    checked: u64,
    coverage: BTreeMap<String, u64>,
    failures: BTreeMap<u64, String>,
    /// Crashes that no one program accounts for.
    strays: Vec<String>,
}

/// The whole body of a test, which its children run again.
pub fn run<P: Program>(sweep: &Sweep) {
    if support::is_child() {
        return child::serve::<P>(sweep);
    }
    let first = setting("PROGRAMS_FIRST").unwrap_or(0);
    let count = setting(sweep.count_variable).unwrap_or(sweep.default_count);
    let launcher = Launcher::new(sweep);
    let report = check_range(&launcher, first..first + count, sweep.batch, P::GROUP);

    println!("checked {} of {count} programs: {:?}", report.checked, report.coverage);
    let passed = report.failures.is_empty() && report.strays.is_empty();
    assert!(passed, "{}", explain::<P>(&launcher, &report));
    assert!(count > 0 && report.checked == count, "checked {} of {count}", report.checked);
    if count >= sweep.default_count {
        let is_missing = |name: &&&str| !report.coverage.contains_key(**name);
        let missing: Vec<_> = sweep.required.iter().filter(is_missing).collect();
        assert!(missing.is_empty(), "these never occurred: {missing:?}");
    }
}

fn check_range(launcher: &Launcher, seeds: Range<u64>, batch: u64, group: u64) -> Report {
    let cores = thread::available_parallelism().map_or(1, |cores| cores.get() as u64);
    let workers = setting("PROGRAMS_WORKERS").map_or(cores, |limit| limit.clamp(1, cores));
    let (next, failures) = (AtomicU64::new(seeds.start), AtomicUsize::new(0));
    let work = || {
        let mut report = Report::default();
        loop {
            let start = next.fetch_add(batch, Relaxed);
            if start >= seeds.end || failures.load(Relaxed) >= MAX_FAILURES {
                return report;
            }
            let before = report.failures.len();
            supervise(launcher, start..seeds.end.min(start + batch), group, &mut report);
            failures.fetch_add(report.failures.len() - before, Relaxed);
        }
    };
    let mut total = Report::default();
    thread::scope(|scope| {
        let workers: Vec<_> = (0..workers).map(|_| scope.spawn(work)).collect();
        for report in workers.into_iter().map(|worker| worker.join().unwrap()) {
            total.checked += report.checked;
            total.cover(report.coverage);
            total.failures.extend(report.failures);
            total.strays.extend(report.strays);
        }
    });
    total
}

/// Runs a batch in a child, and says whether it crashed. A group that crashes is run again singly,
/// and the batch goes on.
fn supervise(launcher: &Launcher, mut seeds: Range<u64>, group: u64, report: &mut Report) -> bool {
    let mut has_crashed = false;
    while !seeds.is_empty() {
        let outcome = launcher.run(&Job::Seeds { seeds: seeds.clone(), group });
        report.checked += outcome.checked;
        report.cover(outcome.coverage);
        report.failures.extend(outcome.failures);
        let Some(crash) = outcome.crash else { break };

        let start = seeds.start + outcome.checked;
        let end = seeds.end.min(start + group);
        if end == start + 1 {
            report.checked += 1;
            report.failures.insert(start, crash);
        } else if !supervise(launcher, start..end, 1, report) {
            report.strays.push(format!("seeds {}..{end}: {crash}", seeds.start));
        }
        (seeds.start, has_crashed) = (end, true);
    }
    has_crashed
}

impl Report {
    fn cover(&mut self, counts: impl IntoIterator<Item = (String, u64)>) {
        for (name, count) in counts {
            *self.coverage.entry(name).or_default() += count;
        }
    }
}

/// Shrinks a few failures, each time the one least like those before it, so that a common fault
/// does not hide a rare one. Those with all the operations of a shrunk program are only counted.
fn explain<P: Program>(launcher: &Launcher, report: &Report) -> String {
    let max_shrunk = setting("PROGRAMS_SHRUNK").unwrap_or(DEFAULT_SHRUNK) as usize;
    let operations = |program: &P| BTreeSet::from_iter(program.operations());
    let describe = |&seed: &u64| (seed, operations(&Lineage::of(seed).program()));
    let mut waiting: BTreeMap<_, _> = report.failures.keys().map(describe).collect();
    let mut blame = BTreeMap::<&str, usize>::new();
    let (mut kinds, mut unrepeated) = (Vec::new(), Vec::new());
    while kinds.len() < max_shrunk && unrepeated.len() < 4 * max_shrunk {
        let likeness =
            |seed: &u64| -> usize { waiting[seed].iter().filter_map(|name| blame.get(name)).sum() };
        let Some(seed) = waiting.keys().copied().min_by_key(likeness) else { break };
        waiting.remove(&seed);
        let Some((program, message)) = shrink::<P>(launcher, seed) else {
            unrepeated.push(format!("seed {seed}: {}", report.failures[&seed]));
            continue;
        };
        let needed = operations(&program);
        let (alike, rest): (BTreeMap<_, _>, _) =
            waiting.into_iter().partition(|(_, own)| own.is_superset(&needed));
        waiting = rest;
        needed.into_iter().for_each(|name| *blame.entry(name).or_default() += 1);
        let text = format!("seed {seed}, shrunk:\n{program}\n{message}");
        kinds.push((text, Vec::from_iter(alike.into_keys())));
    }

    let mut text = format!("{} of {} programs failed\n", report.failures.len(), report.checked);
    for (example, alike) in &kinds {
        write!(text, "\n{example}\n{}", list("more with these operations", alike)).unwrap();
    }
    text + "\n"
        + &list("not shrunk", &Vec::from_iter(waiting.into_keys()))
        + &list("passed when run alone, as after a write outside a buffer", &unrepeated)
        + &list("crashes that no one program accounts for", &report.strays)
}

fn list(title: &str, items: &[impl Display]) -> String {
    let shown: Vec<_> = items.iter().take(MAX_LISTED).map(ToString::to_string).collect();
    match items.len() {
        0 => String::new(),
        count => format!("{count} {title}: {}\n", shown.join(", ")),
    }
}

/// The simplest descendant that fails in a process of its own, and how it fails.
fn shrink<P: Program>(launcher: &Launcher, seed: u64) -> Option<(P, String)> {
    let mut lineage = Lineage::of(seed);
    let alone = |lineage: &Lineage| launcher.run(&Job::One(lineage.clone())).failure();
    let mut message = alone(&lineage)?.1;
    let (started, mut first) = (Instant::now(), 0);
    while started.elapsed() < MAX_SHRINK_TIME {
        let job = Job::Simpler { lineage: lineage.clone(), first };
        let Some((passed, failure)) = launcher.run(&job).failure() else { break };
        let index = first + passed;
        if index >= lineage.program::<P>().simpler().len() as u64 {
            break;
        }
        let candidate = lineage.then(index);
        // One that passed before it may have damaged the heap.
        match if passed == 0 { Some((0, failure)) } else { alone(&candidate) } {
            Some((_, failure)) => (lineage, message, first) = (candidate, failure, 0),
            None => first = index + 1,
        }
    }
    Some((lineage.program(), message))
}

fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|value| value.parse().expect(name))
}
