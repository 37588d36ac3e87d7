//! Compares what the transforms refuse with the table in the manual.

use std::collections::BTreeMap;

use crate::call::REFUSED;

const MANUAL: &str = include_str!("../../docs/transforms.md");

/// A transform that failed on a call that works without it.
#[derive(Debug)]
pub struct Refusal {
    operation: String,
    /// Such as `vjp`, or `vmap of vjp`.
    transforms: String,
    message: String,
}

impl Refusal {
    pub fn parse(line: &str) -> Option<Self> {
        let mut fields = line.strip_prefix(REFUSED)?.splitn(3, '\t').map(String::from);
        // The sweep has a name for each method of `at`.
        let operation = fields.next().map(|name| match name.starts_with("at_") {
            true => "at".to_owned(),
            false => name,
        })?;
        Some(Self { operation, transforms: fields.next()?, message: fields.next()? })
    }
}

/// One operation and one transform of a row of the table.
#[derive(Debug)]
struct Entry {
    operation: &'static str,
    transform: &'static str,
    message: &'static str,
}

impl Entry {
    fn explains(&self, refusal: &Refusal) -> bool {
        self.operation == refusal.operation
            && refusal.transforms.split(" of ").any(|transform| transform == self.transform)
            && refusal.message.to_lowercase().contains(&self.message.to_lowercase())
    }
}

fn entries() -> Vec<Entry> {
    let (_, section) = MANUAL.split_once("### What is refused").unwrap();
    let lines = section.lines().skip_while(|line| !line.starts_with("|---")).skip(1);
    let quoted = |cell: &'static str| cell.split('`').skip(1).step_by(2);
    let mut entries = Vec::new();
    for row in lines.take_while(|line| line.starts_with('|')) {
        let cells: Vec<_> = row.split('|').collect();
        let message = quoted(cells[3]).next().unwrap();
        for operation in quoted(cells[1]) {
            entries.extend(quoted(cells[2]).map(|transform| Entry {
                operation,
                transform,
                message,
            }));
        }
    }
    entries
}

pub fn assert_listed(refusals: &[&Refusal]) {
    let entries = entries();
    let unlisted =
        refusals.iter().filter(|found| !entries.iter().any(|entry| entry.explains(found)));
    let examples: BTreeMap<_, _> =
        unlisted.map(|found| ((&found.operation, &found.transforms), &found.message)).collect();
    assert!(examples.is_empty(), "docs/transforms.md does not list {examples:#?}");
}

pub fn assert_all_occur(refusals: &[&Refusal]) {
    let mut unseen = entries();
    unseen.retain(|entry| !refusals.iter().any(|found| entry.explains(found)));
    assert!(unseen.is_empty(), "docs/transforms.md lists what was never refused: {unseen:#?}");
}
