//! Applies and undoes patches, in memory.

use std::path::Path;
use std::{fs, mem};

use diffy::Patch;

use crate::Result;
use crate::sources::Files;

/// Applies `vendor/patches`.
pub fn apply_ours(files: &mut Files) -> Result<()> {
    let is_patch = |(name, _): &(String, _)| name.starts_with("vendor/patches/");
    let patches: Files;
    (patches, *files) = mem::take(files).into_iter().partition(is_patch);
    for (name, text) in &patches {
        let patch = Patch::from_bytes(text)?;
        apply(files, target(&patch)?, &patch).map_err(|error| format!("{name}: {error}"))?;
    }
    Ok(())
}

/// Takes the Git patches in `folder` back out of the tree `name`, last first.
pub fn undo(folder: &Path, name: &str, files: &mut Files) -> Result<()> {
    let paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
    let mut paths = paths.collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "patch"));
    paths.sort();
    for path in paths.iter().rev() {
        for one_file in fs::read_to_string(path)?.split("diff --git ").skip(1) {
            let patch = Patch::from_bytes(one_file.as_bytes())?;
            apply(files, &format!("{name}/{}", target(&patch)?), &patch.reverse())
                .map_err(|error| format!("cannot undo {}: {error}", path.display()))?;
        }
    }
    Ok(())
}

fn target<'a>(patch: &'a Patch<'_, [u8]>) -> Result<&'a str> {
    let path = patch.original().and_then(|path| path.strip_prefix(b"a/"));
    Ok(str::from_utf8(path.unwrap_or_default())?)
}

fn apply(files: &mut Files, target: &str, patch: &Patch<'_, [u8]>) -> Result<()> {
    let content = files.get_mut(target).ok_or(format!("there is no file `{target}`"))?;
    *content = diffy::apply_bytes(content, patch)
        .map_err(|error| format!("it does not fit this version of {target}: {error}"))?;
    Ok(())
}
