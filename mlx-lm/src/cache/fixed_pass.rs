//! One step of a batch whose rows never change, with its [`Cache`] written [in place](super::in_place).

use mlx_rs::nn::KvCache;
use mlx_rs::prelude::*;

use super::in_place::{Destination, InPlace, Store, too_large};
use super::kernel::Kernels;
use super::{Cache, Slot, first_visible, no_keys};
use crate::list::find_or_add;

pub(crate) struct FixedPass<'a> {
    cache: &'a mut Cache,
    kernels: &'a mut Kernels,
    /// Padding shifts a row's positions, which changes nothing: only their differences matter.
    positions: Array,
    /// The places for each column and window that has been used.
    places: Vec<((i32, Option<i32>), Array)>,
}

impl<'a> FixedPass<'a> {
    /// The caller adds the new position to the cache's length afterwards.
    pub fn new(cache: &'a mut Cache, kernels: &'a mut Kernels) -> Result<Self> {
        let positions = Array::from_slice(&vec![cache.len; cache.rows as usize], [cache.rows])?;
        Ok(Self { cache, kernels, positions, places: Vec::new() })
    }
}

impl InPlace for FixedPass<'_> {
    #[allow(unsafe_code)]
    fn attend_in_place(
        &mut self,
        block: usize,
        qkv: &Array,
        scale: f32,
        store: &Store<'_>,
    ) -> Result<Array> {
        let Cache { slots, len, rows, padding, .. } = &mut *self.cache;
        let Slot::Attention(slot) = &mut slots[block] else { return Err(no_keys(block)) };
        let (buffers, column) = &add_position(&mut slot.store, block)?;
        let window = slot.store.window();
        let (key, first) = ((*column, window), first_visible(*len, window));
        let make = || {
            let seen = |row| *len + 1 - first.max(*padding.get(row as usize).unwrap_or(&0));
            let lines = (0..*rows).chain((0..*rows).map(|_| *column)).chain((0..*rows).map(seen));
            let lines = Vec::from_iter(lines.map(|number| number as u32));
            Ok((key, Array::from_slice(&lines, [3, *rows])?))
        };
        let (_, places) = find_or_add(&mut self.places, |(other, _)| *other == key, make)?;
        let queries = store(qkv, &self.positions, Destination { buffers, places })?;
        // SAFETY: A cache's buffers are whole results of operations, never views.
        let result =
            unsafe { self.kernels.attend(&queries, buffers, (places, *len + 1 - first), scale) };
        result?.ok_or_else(too_large)
    }
}

/// Makes `store` one position longer, and returns its buffers and the column that is to be filled.
fn add_position(store: &mut KvCache, block: usize) -> Result<([Array; 2], i32)> {
    let parts = |store: &KvCache| {
        let (keys, values, start) = store.buffers().ok_or_else(|| no_keys(block))?;
        Ok::<_, Error>(([keys.clone(), values.clone()], start))
    };
    let (len, ([keys, values], start)) = (store.len(), parts(store)?);
    if len - start < keys.dim(2)? {
        store.set_buffers(keys, values, start)?;
        store.truncate(len + 1);
    } else {
        // Any position will do to make the buffers grow.
        store.append(keys.get((.., .., ..1))?, values.get((.., .., ..1))?)?;
    }
    parts(store).map(|(buffers, start)| (buffers, len - start))
}

#[cfg(test)]
mod tests {
    use mlx_rs::nn::KvCache;
    use mlx_rs::prelude::*;

    use super::add_position;

    #[test]
    fn each_new_column_follows_the_positions_that_it_sees() -> Result<()> {
        for mut store in [KvCache::new(), KvCache::with_window(3)?] {
            let number = |position: i32| Array::from_slice(&[position], [1, 1, 1, 1]);
            store.append(number(0)?, number(0)?)?;
            for position in 1..600 {
                let ([mut keys, values], column) = add_position(&mut store, 0)?;
                keys.set((.., .., column..column + 1), number(position)?)?;
                let seen = store.window().unwrap_or(position + 1).min(position + 1);
                let held = keys.get((.., .., column + 1 - seen..column + 1))?.to_vec::<i32>()?;
                assert_eq!(held, Vec::from_iter(position + 1 - seen..=position));
                assert_eq!(store.len(), position + 1);
                store.set_buffers(keys, values, position - column)?;
                store.truncate(position + 1);
            }
        }
        Ok(())
    }
}
