//! The process-wide key, from which each draw without a key of its own splits one off.
//!
//! It lives on the host, so it costs no graph nodes and belongs to no thread or stream. A thread
//! that is inside a compiled or checkpointed function gets its keys from that function instead.

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::mem::ManuallyDrop;
use std::vec;

use parking_lot::Mutex;

use crate::array::Array;
use crate::error::{Result, ensure, invalid};
use crate::ffi;

type Words = [u32; 2];

static KEY: Mutex<Option<Words>> = Mutex::new(None);

/// Where keys come from inside a function.
enum Scope {
    /// From an input of a compiled function, so that each call draws afresh.
    Traced {
        key: Array,
        draws: usize,
    },
    /// From outside, and are noted for a second run.
    Recording(Vec<Array>),
    Replaying(vec::IntoIter<Array>),
}

thread_local! {
    /// Innermost last. It has no destructor, and so can be used in any other.
    static SCOPES: Cell<Option<ManuallyDrop<Vec<Scope>>>> = const { Cell::new(None) };
}

/// Seeds the draws of every thread that are given no key. The sequence is that of Python MLX.
///
/// It is an error inside a compiled or checkpointed function, where it would act only once.
pub fn seed(seed: u64) -> Result<()> {
    set_words([(seed >> 32) as u32, seed as u32])
}

/// The process-wide key, as two `u32`. Giving it to [`set_state`] repeats the draws from here on.
pub fn state() -> Result<Array> {
    with_scopes(|scopes| obtain(scopes, false))
}

/// Restores a key that [`state`] returned.
pub fn set_state(key: &Array) -> Result<()> {
    ensure!(key.shape() == [2], "set_state: a key is uint32[2], not {}", key.summary());
    let words = key.to_vec()?;
    set_words([words[0], words[1]])
}

/// The key for one draw.
pub(crate) fn next_key() -> Result<Array> {
    with_scopes(|scopes| obtain(scopes, true))
}

/// The key from which a compiled function makes this many draws, which no other thread then gets.
/// There is none inside another function, which has to see each draw.
pub(crate) fn reserve(draws: usize) -> Result<Option<Array>> {
    if draws > 0 && with_scopes(|scopes| !scopes.is_empty()) {
        return Ok(None);
    }
    let first = with_words(|words| {
        let first = *words;
        for _ in 0..draws {
            split(words);
        }
        first
    });
    Array::from_slice(&first, [2]).map(Some)
}

/// Runs `body` with its draws coming from `key`, and also returns how many it made.
pub(crate) fn drawing_from<R>(key: Array, body: impl FnOnce() -> R) -> (R, usize) {
    match within(Scope::Traced { key, draws: 0 }, body) {
        (result, Some(Scope::Traced { draws, .. })) => (result, draws),
        (result, _) => (result, 0),
    }
}

/// Runs `body`, and also returns the keys that it was given.
pub(crate) fn recording<R>(body: impl FnOnce() -> R) -> (R, Vec<Array>) {
    match within(Scope::Recording(Vec::new()), body) {
        (result, Some(Scope::Recording(keys))) => (result, keys),
        (result, _) => (result, Vec::new()),
    }
}

/// Runs `body` with the keys that [`recording`] returned.
pub(crate) fn replaying<R>(keys: Vec<Array>, body: impl FnOnce() -> R) -> R {
    within(Scope::Replaying(keys.into_iter()), body).0
}

fn within<R>(scope: Scope, body: impl FnOnce() -> R) -> (R, Option<Scope>) {
    struct Leave<'a>(&'a mut Option<Scope>);
    impl Drop for Leave<'_> {
        fn drop(&mut self) {
            *self.0 = with_scopes(Vec::pop);
        }
    }
    let mut ended = None;
    with_scopes(|scopes| scopes.push(scope));
    let on_exit = Leave(&mut ended);
    let result = body();
    drop(on_exit);
    (result, ended)
}

/// The key for a draw, or else the one that the next would be split from.
fn obtain(scopes: &mut [Scope], is_draw: bool) -> Result<Array> {
    match scopes.split_last_mut() {
        None => Array::from_slice(&with_words(|key| if is_draw { split(key) } else { *key }), [2]),
        Some((Scope::Traced { key, .. }, _)) if !is_draw => Ok(key.clone()),
        Some((Scope::Traced { key, draws }, _)) => {
            let (kept, drawn) = ffi::random::split(key)?;
            (*key, *draws) = (kept, *draws + 1);
            Ok(drawn)
        }
        Some((Scope::Recording(keys), outer)) => {
            obtain(outer, is_draw).inspect(|key| keys.push(key.clone()))
        }
        Some((Scope::Replaying(keys), _)) => keys.next().ok_or_else(|| {
            invalid!("a checkpointed or custom function made more random draws when it ran again")
        }),
    }
}

fn with_scopes<R>(body: impl FnOnce(&mut Vec<Scope>) -> R) -> R {
    let mut scopes = SCOPES.take().map(ManuallyDrop::into_inner).unwrap_or_default();
    let result = body(&mut scopes);
    SCOPES.set((!scopes.is_empty()).then(|| ManuallyDrop::new(scopes)));
    result
}

fn set_words(words: Words) -> Result<()> {
    let is_traced = with_scopes(|scopes| !scopes.is_empty());
    ensure!(!is_traced, "the random state cannot be set inside a traced function; pass a key");
    *KEY.lock() = Some(words);
    Ok(())
}

fn with_words<R>(body: impl FnOnce(&mut Words) -> R) -> R {
    body(KEY.lock().get_or_insert_with(|| {
        let entropy = RandomState::new().hash_one(());
        [(entropy >> 32) as u32, entropy as u32]
    }))
}

/// MLX's split of a key in two: one half replaces `key`, and the other is returned.
fn split(key: &mut Words) -> Words {
    let (even, odd) = (threefry(*key, [0, 2]), threefry(*key, [1, 3]));
    *key = [even[0], odd[0]];
    [even[1], odd[1]]
}

/// Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
fn threefry([k0, k1]: Words, [mut x, mut y]: Words) -> Words {
    const ROTATIONS: [u32; 8] = [13, 15, 26, 6, 17, 29, 16, 24];
    let schedule = [k0, k1, k0 ^ k1 ^ 0x1BD1_1BDA];
    for round in 0..=20 {
        if round % 4 == 0 {
            let injection = round / 4;
            x = x.wrapping_add(schedule[injection % 3]);
            y = y.wrapping_add(schedule[(injection + 1) % 3]).wrapping_add(injection as u32);
        }
        if round < 20 {
            x = x.wrapping_add(y);
            y = y.rotate_left(ROTATIONS[round % 8]) ^ x;
        }
    }
    [x, y]
}
