//! The crate's modules import one way.

use std::fs;
use std::path::Path;

/// Each may use only those before it.
const ORDER: &str = "error list files fields device cuda source reply tokenizer config cache \
                     decoder layers models model load memory fused generate scheduler chat \
                     evaluate save quantize lora";

/// The text of a module's files, without comments and unit tests.
fn code(path: &Path) -> String {
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path());
        return entries.filter(|path| !path.ends_with("tests")).map(|path| code(&path)).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    text.lines().filter(|line| !line.trim_start().starts_with("//")).collect()
}

#[test]
fn no_module_uses_a_later_one() {
    let order: Vec<_> = ORDER.split(' ').collect();
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        if name == "lib" {
            continue;
        }
        let place = order.iter().position(|known| *known == name).expect(name);
        for rest in code(&path).split("crate::").skip(1) {
            // `use crate::{a, b};` names several.
            let end = if rest.starts_with('{') { rest.find(';') } else { rest.find([':', ';']) };
            let used = rest[..end.unwrap()].split(|c: char| !c.is_alphanumeric() && c != '_');
            for used in used.filter(|word| !word.is_empty()) {
                assert!(order[..=place].contains(&used), "{name} uses {used}");
            }
        }
    }
}
