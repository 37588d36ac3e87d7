//! The keys and values of the positions that attention has already seen.

use crate::error::{Result, ensure, invalid};
use crate::{Array, Tree, ops};

/// The buffers hold a multiple of this many positions.
const BLOCK: i64 = 256;

/// One attention layer's past keys and values, for generating a token at a time.
///
/// It keeps spare room, so that appending writes in place instead of copying the past. Keys and
/// values may differ in width.
///
/// ```
/// use mlx_rs::nn::KvCache;
/// use mlx_rs::prelude::*;
///
/// let mut cache = KvCache::with_window(4)?;
/// let new = |count| ops::zeros([1, 2, count, 8], Dtype::Float32);
/// cache.append(new(10)?, new(10)?)?;
/// let (keys, _values) = cache.append(new(1)?, new(1)?)?;
/// assert_eq!((cache.len(), keys.dim(2)?), (11, 4));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, Default, Tree)]
#[doc(alias = "KVCache", alias = "RotatingKVCache")]
pub struct KvCache {
    /// They hold the positions `start..len`, in order.
    buffers: Option<(Array, Array)>,
    len: i32,
    start: i32,
    window: Option<i32>,
}

impl KvCache {
    /// An empty cache.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty cache for attention in which a position sees only the last `window`, its own
    /// included. It drops older ones whenever its buffers are full, so its memory is bounded.
    pub fn with_window(window: i32) -> Result<Self> {
        ensure!(window > 0, "KvCache: the window must be positive, not {window}");
        Ok(Self { window: Some(window), ..Self::default() })
    }

    /// How many positions it has been given, which is also the position of the next.
    pub fn len(&self) -> i32 {
        self.len
    }

    /// Whether it has been given no positions.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The window that it was made with.
    pub fn window(&self) -> Option<i32> {
        self.window
    }

    /// Forgets every position, and frees the buffers.
    pub fn clear(&mut self) {
        *self = Self { window: self.window, ..Self::default() };
    }

    /// Whether it could go on after [`truncate`](Self::truncate) to `len`. It cannot if it has
    /// dropped positions that the window would then show.
    pub fn can_truncate(&self, len: i32) -> bool {
        len <= 0 || self.start <= self.first_visible(len.min(self.len))
    }

    /// Forgets every position from `len` on.
    pub fn truncate(&mut self, len: i32) {
        self.len = len.clamp(0, self.len);
    }

    /// The whole buffers with their spare room, and the first position in them, for a kernel that
    /// reads them in place.
    pub fn buffers(&self) -> Option<(&Array, &Array, i32)> {
        let (keys, values) = self.buffers.as_ref().filter(|_| self.len > 0)?;
        Some((keys, values, self.start))
    }

    /// Replaces what it holds with `keys` and `values`, whose first position is `start`. They must
    /// include all that the next position sees. After an error the cache is unchanged.
    ///
    /// ```
    /// use mlx_rs::nn::KvCache;
    /// use mlx_rs::prelude::*;
    ///
    /// let at = |positions: &[f32]| Array::from_slice(positions, [1, 1, positions.len(), 1]);
    /// let mut cache = KvCache::with_window(3)?;
    /// assert!(cache.set_buffers(at(&[9.0])?, at(&[9.0])?, 9).is_err());
    /// cache.set_buffers(at(&[8.0, 9.0])?, at(&[8.0, 9.0])?, 8)?;
    /// let (keys, _values) = cache.append(at(&[10.0])?, at(&[10.0])?)?;
    /// assert_eq!((cache.len(), keys.to_vec::<f32>()?), (11, vec![8.0, 9.0, 10.0]));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn set_buffers(&mut self, keys: Array, values: Array, start: i32) -> Result<()> {
        check_pair(&keys, &values)?;
        let len = start.checked_add(keys.dim(2)?).ok_or_else(|| invalid!("KvCache: it is full"))?;
        ensure!(
            start >= 0 && start <= self.first_visible(len),
            "KvCache: positions {start}..{len} are not all that position {len} attends to"
        );
        (self.buffers, self.start, self.len) = (Some((keys, values)), start, len);
        Ok(())
    }

    /// Adds `[batch, heads, positions, features]` keys and values. It returns all of each so far
    /// or, with a window, those from the earliest that the first new position sees. After an error
    /// the cache is unchanged.
    pub fn append(&mut self, keys: Array, values: Array) -> Result<(Array, Array)> {
        check_pair(&keys, &values)?;
        ensure!(
            self.can_truncate(self.len),
            "KvCache: it was truncated to {} positions, but has dropped those before {}",
            self.len,
            self.start
        );
        let end =
            self.len.checked_add(keys.dim(2)?).ok_or_else(|| invalid!("KvCache: it is full"))?;
        let first = self.first_visible(self.len);
        let (old_keys, old_values) = self.buffers().map(|(keys, values, _)| (keys, values)).unzip();
        let fits = old_keys.map_or(Ok(false), |old| old.dim(2).map(|n| end - self.start <= n))?;
        let start = if fits { self.start } else { first };
        let keys = self.write(old_keys, &keys, fits)?;
        let values = self.write(old_values, &values, fits)?;
        let visible = || (.., .., first - start..end - start);
        let result = (keys.get(visible())?, values.get(visible())?);
        (self.buffers, self.start, self.len) = (Some((keys, values)), start, end);
        Ok(result)
    }

    /// The earliest position that `position` attends to.
    fn first_visible(&self, position: i32) -> i32 {
        self.window.map_or(0, |window| (position - (window - 1)).max(0))
    }

    /// Writes in place if `new` fits. Otherwise it makes a larger buffer of what is still visible.
    fn write(&self, old: Option<&Array>, new: &Array, fits: bool) -> Result<Array> {
        let [batch, heads, count, features] = new.dims()?;
        let (first, used) = (self.first_visible(self.len), self.len - self.start);
        let mut parts = Vec::new();
        if let Some(old) = old {
            let [old_batch, old_heads, _, old_features] = old.dims()?;
            let shape = [old_batch, old_heads, self.len, old_features];
            ensure!(
                shape == [batch, heads, self.len, features] && new.dtype() == old.dtype(),
                "KvCache: cannot append {} to {}{shape:?}",
                new.summary(),
                old.dtype()
            );
            if fits {
                let mut buffer = old.clone();
                buffer.set((.., .., used..used + count), new)?;
                return Ok(buffer);
            }
            parts.push(old.get((.., .., first - self.start..used))?);
        }
        // Growing by a share of the length keeps the total copying linear.
        let filled = i64::from(self.len - first) + i64::from(count);
        let growth = if self.window.is_some() { 0 } else { filled / 4 };
        let capacity = (filled + growth.max(BLOCK / 2) + BLOCK - 1) / BLOCK * BLOCK;
        let spare = (capacity.min(i32::MAX.into()) - filled) as i32;
        parts.extend([new.clone(), ops::zeros([batch, heads, spare, features], new.dtype())?]);
        ops::concatenate(parts, 2)
    }
}

fn check_pair(keys: &Array, values: &Array) -> Result<()> {
    ensure!(
        keys.ndim() == 4 && values.ndim() == 4 && keys.shape()[..3] == values.shape()[..3],
        "KvCache: {} and {} are not both [batch, heads, positions, features]",
        keys.summary(),
        values.summary()
    );
    Ok(())
}
