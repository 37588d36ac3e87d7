//! Finds the markers in text that may be cut anywhere, so that the parser never sees a cut.

/// The smallest part of a reply that has a meaning.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Atom {
    Character(char),
    Marker(&'static str),
}

impl Atom {
    pub fn write(self, text: &mut String) {
        match self {
            Self::Character(character) => text.push(character),
            Self::Marker(marker) => text.push_str(marker),
        }
    }
}

/// Removes the first atom of `rest`, unless text that is yet to come could change it.
pub(super) fn next(rest: &mut &str, markers: &[&'static str], is_last: bool) -> Option<Atom> {
    let may_grow = |marker: &&str| marker.len() > rest.len() && marker.starts_with(*rest);
    if !is_last && markers.iter().any(may_grow) {
        return None;
    }
    let matches = markers.iter().filter(|marker| rest.starts_with(**marker));
    let (atom, length) = match matches.max_by_key(|marker| marker.len()) {
        Some(marker) => (Atom::Marker(marker), marker.len()),
        None => rest.chars().next().map(|first| (Atom::Character(first), first.len_utf8()))?,
    };
    *rest = &rest[length..];
    Some(atom)
}
