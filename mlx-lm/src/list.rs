//! Lists that are too short to be worth a map.

use mlx_rs::Result;

/// The first item that `matches`, or else a new last one from `make`.
pub(crate) fn find_or_add<T>(
    list: &mut Vec<T>,
    matches: impl FnMut(&T) -> bool,
    make: impl FnOnce() -> Result<T>,
) -> Result<&mut T> {
    let index = list.iter().position(matches).unwrap_or(list.len());
    if index == list.len() {
        list.push(make()?);
    }
    Ok(&mut list[index])
}
