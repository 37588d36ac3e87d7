//! The cache of a batch whose rows come and go, and are each at a position of their own.

use std::ops::Range;

use mlx_rs::prelude::*;

use super::pool::{Layout, Pool, both, contents_of};
use super::{Cache, Slot, first_visible};
use crate::error::error;

/// The fewest positions that a row has room for.
const MIN_CAPACITY: i32 = 256;
/// A row starts with room for at least this many more tokens.
const MIN_ROOM: i32 = 64;
/// Each pool costs every block an attention call, so a row joins one that is up to this many times
/// larger than it needs. Past that, a long text would waste the memory and time of short ones.
const MAX_WASTE: i32 = 4;

/// The caches of the texts that take a step together. Each is known by a number.
pub(crate) struct BatchCache {
    /// A pass takes the rows in this order.
    groups: Vec<Group>,
    /// For each block, the recurrent state of every row, and of rows that left since the last pass.
    states: Vec<Vec<Array>>,
    state_rows: u32,
    max_capacity: i32,
    /// How many guessed tokens a pass may add to a row, besides its one certain token.
    slack: i32,
    pub is_wide: bool,
}

struct Group {
    pool: Pool,
    rows: Vec<Row>,
}

struct Row {
    id: u64,
    /// Its place in `states`.
    state_row: u32,
    /// The cache that it came with, without the arrays.
    shell: Cache,
}

impl BatchCache {
    /// For texts of up to `max_len` positions.
    pub fn new(max_len: i32, slack: i32, is_wide: bool) -> Self {
        let max_capacity = max_len.saturating_add(slack);
        Self { groups: Vec::new(), states: Vec::new(), state_rows: 0, max_capacity, slack, is_wide }
    }

    /// Drops every row.
    pub fn clear(&mut self) {
        (self.groups, self.states, self.state_rows) = (Vec::new(), Vec::new(), 0);
    }

    /// The rows, in the order of a pass, each with its capacity.
    pub fn rows(&self) -> impl Iterator<Item = (u64, i32)> {
        self.groups
            .iter()
            .flat_map(|group| group.rows.iter().map(|row| (row.id, group.pool.capacity)))
    }

    pub fn nbytes(&self) -> usize {
        let pools = self.groups.iter().map(|group| group.pool.nbytes());
        pools.chain(self.states.iter().flatten().map(Array::nbytes)).sum()
    }

    /// The capacity that a row of `len` positions would get now.
    pub fn capacity_for(&self, len: i32) -> i32 {
        let wanted = len.saturating_add(self.slack + MIN_ROOM).max(MIN_CAPACITY) as u32;
        let own = wanted.next_power_of_two().min(self.max_capacity as u32) as i32;
        let existing = self.groups.iter().map(|group| group.pool.capacity);
        // Taking the largest lets the smaller pools drain away.
        existing.filter(|&other| other / MAX_WASTE <= own).fold(own, i32::max)
    }

    /// Whether a row of `len` positions needs a larger capacity before the next pass.
    pub fn outgrows(&self, len: i32, capacity: i32) -> bool {
        len + self.slack >= capacity
    }

    /// Copies a cache of one row in. Up to `spare_rows` more rows may be allocated for later.
    pub fn join(&mut self, id: u64, cache: &Cache, spare_rows: i32) -> Result<()> {
        let capacity = self.capacity_for(cache.len);
        let known = self.groups.iter().position(|group| group.pool.capacity == capacity);
        if known.is_none() {
            let pool = Pool::new(cache, capacity, self.slack)?;
            self.groups.push(Group { pool, rows: Vec::new() });
        }
        let index = known.unwrap_or(self.groups.len() - 1);
        let Group { pool, rows } = &mut self.groups[index];
        let used = rows.len() as i32;
        if used == pool.height {
            pool.resize(used + 1 + spare_rows.min(used / 2))?;
        }
        pool.write(used, cache.len, &contents_of(cache)?)?;

        let mut shell = cache.clone();
        (shell.history, shell.final_len, shell.tokens) = (None, 0, Vec::new());
        self.states.resize(shell.slots.len(), Vec::new());
        for (slot, all) in shell.slots.iter_mut().zip(&mut self.states) {
            match slot {
                Slot::None => {}
                Slot::Attention(slot) => slot.store.clear(),
                Slot::Recurrent(own) if self.state_rows == 0 => *all = std::mem::take(own),
                Slot::Recurrent(own) => {
                    for (all, own) in all.iter_mut().zip(std::mem::take(own)) {
                        *all = ops::concatenate([&*all, &own], 0)?;
                    }
                }
            }
        }
        rows.push(Row { id, state_row: self.state_rows, shell });
        self.state_rows += 1;
        Ok(())
    }

    /// A cache of its own with a copy of a row, which has read the start of `text`.
    pub fn copy_out(&self, id: u64, text: &[u32]) -> Result<Cache> {
        let (group, index) = self.find(id)?;
        let Group { pool, rows } = &self.groups[group];
        let (mut cache, own) = (rows[index].shell.clone(), rows[index].state_row as i32);
        let contents = pool.read(index as i32, cache.len)?;
        for ((slot, contents), all) in cache.slots.iter_mut().zip(contents).zip(&self.states) {
            match (slot, contents) {
                (Slot::Attention(slot), Some([keys, values])) => {
                    let start = first_visible(cache.len, slot.store.window());
                    slot.store.set_buffers(keys, values, start)?;
                }
                (Slot::Recurrent(state), _) => {
                    let copy = |all: &Array| all.get(own..own + 1)?.contiguous();
                    *state = all.iter().map(copy).collect::<Result<_>>()?;
                }
                _ => {}
            }
        }
        cache.tokens = text[..cache.len()].to_vec();
        eval(&cache.arrays()).map(|()| cache)
    }

    /// Drops a row, and moves its pool's last row into the gap. One that `is_spoilt` may hold NaN.
    pub fn remove(&mut self, id: u64, is_spoilt: bool) -> Result<()> {
        let (group, index) = self.find(id)?;
        let Group { pool, rows } = &mut self.groups[group];
        rows.swap_remove(index);
        let used = rows.len() as i32;
        if used == 0 {
            self.groups.remove(group);
            if self.groups.is_empty() {
                self.clear();
            }
            return Ok(());
        }
        if is_spoilt {
            pool.erase(index as i32)?;
        }
        if let Some(len) = rows.get(index).map(|moved| moved.shell.len) {
            pool.write(index as i32, len, &pool.read(used, len)?)?;
        }
        if used * 4 <= pool.height { pool.resize(used * 2) } else { Ok(()) }
    }

    /// Frees the spare rows.
    pub fn shrink_to_fit(&mut self) -> Result<()> {
        for Group { pool, rows } in &mut self.groups {
            if pool.height > rows.len() as i32 {
                pool.resize(rows.len() as i32)?;
            }
        }
        self.order_states()?;
        eval(&self.states)
    }

    /// Keeps the first `counts[row]` of the positions that the last pass wrote to each row.
    pub fn advance(&mut self, counts: &[i32]) {
        let rows = self.groups.iter_mut().flat_map(|group| &mut group.rows);
        rows.zip(counts).for_each(|(row, count)| row.shell.len += count);
    }

    /// Starts a pass of `count` tokens for each row.
    pub fn start_pass(&mut self, count: i32) -> Result<BatchPass<'_>> {
        self.order_states()?;
        let rows = self.groups.iter().flat_map(|group| &group.rows);
        let lens: Vec<_> = rows.map(|row| row.shell.len).collect();
        let offsets = Array::from_slice(&lens, lens.len())?;
        Ok(BatchPass { cache: self, lens, offsets, count, layouts: Vec::new() })
    }

    fn order_states(&mut self) -> Result<()> {
        let rows = self.groups.iter_mut().flat_map(|group| &mut group.rows);
        let order: Vec<_> =
            rows.zip(0..).map(|(row, new)| std::mem::replace(&mut row.state_row, new)).collect();
        if !order.iter().copied().eq(0..self.state_rows) {
            let indices = Array::from_slice(&order, order.len())?;
            for state in self.states.iter_mut().flatten() {
                *state = state.take(&indices, 0)?;
            }
        }
        self.state_rows = order.len() as u32;
        Ok(())
    }

    fn find(&self, id: u64) -> Result<(usize, usize)> {
        let place = |(group, Group { rows, .. }): (usize, &Group)| {
            Some((group, rows.iter().position(|row| row.id == id)?))
        };
        let found = self.groups.iter().enumerate().find_map(place);
        found.ok_or_else(|| error!(InvalidArgument, "text {id} is not in the batch"))
    }
}

/// A [`BatchCache`] during one pass.
pub(crate) struct BatchPass<'a> {
    cache: &'a mut BatchCache,
    lens: Vec<i32>,
    /// `lens`, on the device.
    pub offsets: Array,
    count: i32,
    /// For each window that has been used, the layout of each pool.
    layouts: Vec<(Option<i32>, Vec<Layout>)>,
}

impl BatchPass<'_> {
    pub fn state(&mut self, block: usize) -> &mut Vec<Array> {
        &mut self.cache.states[block]
    }

    /// Adds every row's new keys and values to a block.
    pub fn append(&mut self, block: usize, window: Option<i32>, new: [Array; 2]) -> Result<()> {
        let (layouts, ranges) = (self.layouts_for(block, window)?, self.ranges());
        let pools = self.cache.groups.iter_mut().zip(&self.layouts[layouts].1);
        for ((group, layout), rows) in pools.zip(ranges) {
            group.pool.append(block, layout, both(&new, |all| rows_of(all, rows.clone()))?)?;
        }
        Ok(())
    }

    /// Calls `attend` with each pool's queries, keys and values, and mask, and joins the results.
    pub fn attend(
        &mut self,
        block: usize,
        window: Option<i32>,
        queries: &Array,
        attend: impl Fn(&Array, &[Array; 2], Mask<'_>) -> Result<Array>,
    ) -> Result<Array> {
        let layouts = self.layouts_for(block, window)?;
        let pools = self.cache.groups.iter().zip(&self.layouts[layouts].1);
        let parts = pools.zip(self.ranges()).map(|((group, layout), rows)| {
            let (visible, mask) = group.pool.visible(block, layout)?;
            attend(&rows_of(queries, rows)?, &visible, mask)
        });
        ops::concatenate(parts.collect::<Result<Vec<_>>>()?, 0)
    }

    fn layouts_for(&mut self, block: usize, window: Option<i32>) -> Result<usize> {
        if let Some(known) = self.layouts.iter().position(|(other, _)| *other == window) {
            return Ok(known);
        }
        let pools = self.cache.groups.iter().zip(self.ranges());
        let layouts =
            pools.map(|(group, rows)| group.pool.layout(block, &self.lens[rows], self.count));
        self.layouts.push((window, layouts.collect::<Result<_>>()?));
        Ok(self.layouts.len() - 1)
    }

    /// The rows of the pass that each pool has.
    fn ranges(&self) -> Vec<Range<usize>> {
        let mut end = 0;
        let next = |group: &Group| {
            end += group.rows.len();
            end - group.rows.len()..end
        };
        self.cache.groups.iter().map(next).collect()
    }
}

fn rows_of(all: &Array, rows: Range<usize>) -> Result<Array> {
    if rows.len() == all.dim(0)? as usize { Ok(all.clone()) } else { all.get(rows) }
}
