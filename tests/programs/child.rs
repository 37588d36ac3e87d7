//! A child process: the job that it is given, and the lines with which it answers.

use std::collections::BTreeMap;
use std::ops::Range;
use std::process::{self, Command};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, thread};

use serde::{Deserialize, Serialize};

use crate::runner::{Program, Sweep};
use crate::support;

const JOB: &str = "PROGRAMS_JOB";
const WRAPPER: &str = "PROGRAMS_WRAPPER";
const READY: &str = "@ready";
const CHECKED: &str = "@checked ";
const FAILED: &str = "@failed ";
const COVERED: &str = "@covered ";
/// For a child that is too broken to notice that it hangs.
const BATCH_TIMEOUT: Duration = Duration::from_secs(7_200);
const MAX_LOG_LINES: usize = 30;

/// Names a program across processes: a seed, and then a choice from each call of `simpler`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Lineage {
    seed: u64,
    choices: Vec<u64>,
}

impl Lineage {
    pub fn of(seed: u64) -> Self {
        Self { seed, choices: Vec::new() }
    }

    pub fn then(&self, choice: u64) -> Self {
        Self { seed: self.seed, choices: [&self.choices[..], &[choice]].concat() }
    }

    pub fn program<P: Program>(&self) -> P {
        let root = P::generate(&mut fastrand::Rng::with_seed(self.seed));
        let choose = |program: P, &choice: &u64| program.simpler().swap_remove(choice as usize);
        self.choices.iter().fold(root, choose)
    }
}

#[derive(Serialize, Deserialize)]
pub enum Job {
    /// The program of each seed, `group` at a time.
    Seeds {
        seeds: Range<u64>,
        group: u64,
    },
    One(Lineage),
    /// The simpler programs from number `first` on, until one fails.
    Simpler {
        lineage: Lineage,
        first: u64,
    },
}

#[derive(Default)]
pub struct Outcome {
    /// How many programs got a verdict.
    pub checked: u64,
    /// By seed, or else by position in the job.
    pub failures: Vec<(u64, String)>,
    pub coverage: Vec<(String, u64)>,
    pub crash: Option<String>,
}

impl Outcome {
    /// The position in the job of the first program that failed or crashed, and how it did.
    pub fn failure(self) -> Option<(u64, String)> {
        self.failures.into_iter().next().or(self.crash.map(|crash| (self.checked, crash)))
    }
}

pub struct Launcher {
    this_test: Command,
}

impl Launcher {
    /// Call it on the test's own thread, which has the test's name.
    pub fn new(sweep: &Sweep) -> Self {
        let mut this_test = support::this_test();
        // The workers fill the cores already.
        this_test.env("OPENBLAS_NUM_THREADS", "1").envs(sweep.environment.iter().copied());
        Self { this_test }
    }

    pub fn run(&self, job: &Job) -> Outcome {
        let script = format!("ulimit -c 0; exec {} \"$@\"", env::var(WRAPPER).unwrap_or_default());
        let mut command = Command::new("sh");
        command.args(["-c", &script, "sh"]).arg(self.this_test.get_program());
        command.args(self.this_test.get_args()).env(JOB, serde_json::to_string(job).unwrap());
        command.envs(self.this_test.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let (status, log) = support::run_with_deadline(&mut command, BATCH_TIMEOUT);
        let Some((_, log)) = log.split_once(READY) else { panic!("no start: {status}\n{log}") };

        let (mut outcome, mut remarks) = (Outcome::default(), Vec::new());
        for line in log.lines().filter(|line| !line.is_empty()) {
            let numbered = |prefix| {
                let (number, text) = line.strip_prefix(prefix)?.split_once(' ')?;
                Some((number.parse::<u64>().ok()?, text.to_owned()))
            };
            if let Some((count, _)) = numbered(CHECKED) {
                outcome.checked += count;
            } else if let Some(failure) = numbered(FAILED) {
                outcome.failures.push(failure);
            } else if let Some((count, name)) = numbered(COVERED) {
                outcome.coverage.push((name, count));
            } else if remarks.len() < MAX_LOG_LINES {
                remarks.push(line);
            }
        }
        if !(status.success() && log.contains("1 passed")) {
            outcome.crash = Some(format!("{status}: {}", remarks.join("\n")));
        }
        outcome
    }
}

/// Does the job that this process was started for.
pub fn serve<P: Program>(sweep: &Sweep) {
    let job = serde_json::from_str(&env::var(JOB).expect(JOB)).unwrap();
    (sweep.prepare)();
    // A memory checker is that much slower.
    let progress = watchdog(sweep.timeout * if env::var_os(WRAPPER).is_some() { 20 } else { 1 });
    println!("{READY}");
    let check = |first: u64, programs: &[P]| {
        let verdicts = P::check_all(programs);
        assert_eq!(verdicts.len(), programs.len());
        for (number, verdict) in (first..).zip(&verdicts) {
            if let Err(message) = verdict {
                println!("{FAILED}{number} {}", message.replace('\n', " "));
            }
        }
        println!("{CHECKED}{} programs", verdicts.len());
        progress.send(()).unwrap();
        verdicts.iter().all(Result::is_ok)
    };

    match job {
        Job::Seeds { seeds, group } => {
            let mut coverage = BTreeMap::<_, u64>::new();
            for first in seeds.clone().step_by(group as usize) {
                let seeds = first..seeds.end.min(first + group);
                let programs: Vec<P> = seeds.map(|seed| Lineage::of(seed).program()).collect();
                check(first, &programs);
                for program in &programs {
                    for name in program.operations().into_iter().chain(program.tags()) {
                        *coverage.entry(name).or_default() += 1;
                    }
                }
            }
            coverage.iter().for_each(|(name, count)| println!("{COVERED}{count} {name}"));
        }
        Job::One(lineage) => {
            check(0, &[lineage.program()]);
        }
        Job::Simpler { lineage, first } => {
            let candidates = lineage.program::<P>().simpler().into_iter().skip(first as usize);
            for (position, candidate) in (0..).zip(candidates) {
                if !check(position, &[candidate]) {
                    break;
                }
            }
        }
    }
}

/// Aborts the process unless something is sent within each `timeout`.
fn watchdog(timeout: Duration) -> mpsc::Sender<()> {
    let (progress, watched) = mpsc::channel();
    thread::spawn(move || {
        loop {
            match watched.recv_timeout(timeout) {
                Ok(()) => {}
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {
                    println!("hung for {timeout:?}");
                    process::abort();
                }
            }
        }
    });
    progress
}
