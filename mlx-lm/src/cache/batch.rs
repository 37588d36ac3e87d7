//! The cache of a batch whose rows come and go, and are each at a position of their own.

use mlx_rs::prelude::*;

use super::pool::{Pool, contents_of};
use super::{BatchPass, Cache, InPlace, Part, Slot, first_visible};
use crate::cuda::Span;
use crate::error::{ensure, error};
use crate::list::find_or_add;

/// A row starts with room for at least this many more tokens.
const MIN_ROOM: i32 = 64;
/// Each pool costs every block an attention call, so a row joins one that is up to this many times
/// larger than it needs. Past that, a long text would waste the memory and time of short ones.
const MAX_WASTE: i32 = 4;
/// A row that leaves makes a gap, which the next to join fills. Each gap may cost every block an
/// attention call, so past this many they are closed by moving rows.
const MAX_GAPS: usize = 4;

/// The caches of the texts that take a step together. Each is known by a number.
pub(crate) struct BatchCache {
    /// A pass takes the rows in this order.
    groups: Vec<Group>,
    /// For each block, the recurrent state of every row, and of rows that left since the last pass.
    states: Vec<Vec<Array>>,
    state_rows: u32,
    min_capacity: i32,
    max_capacity: i32,
    /// How many guessed tokens a pass may add to a row, besides its one certain token.
    slack: i32,
    pub is_wide: bool,
    /// Whether its passes are fused, and so write to the pools [in place](super::in_place).
    pub is_in_place: bool,
}

struct Group {
    pool: Pool,
    /// In the order of their places.
    rows: Vec<Row>,
}

struct Row {
    id: u64,
    /// Its place in the pool.
    place: i32,
    /// Its place in `states`.
    state_row: u32,
    /// The cache that it came with, without the arrays.
    shell: Cache,
}

/// How many positions a row has, and how many it has room for.
#[derive(Clone, Copy)]
pub(crate) struct RowSize {
    pub len: i32,
    pub capacity: i32,
}

impl BatchCache {
    /// For texts of up to `max_len` positions, in rows with room for at least `min_capacity`.
    pub fn new(min_capacity: i32, max_len: i32, slack: i32, is_wide: bool) -> Self {
        let max_capacity = max_len.saturating_add(slack);
        let (groups, states) = Default::default();
        Self {
            groups,
            states,
            state_rows: 0,
            min_capacity,
            max_capacity,
            slack,
            is_wide,
            is_in_place: false,
        }
    }

    /// Drops every row.
    pub fn clear(&mut self) {
        (self.groups, self.states, self.state_rows) = (Vec::new(), Vec::new(), 0);
    }

    /// The rows, in the order of a pass.
    pub fn rows(&self) -> impl Iterator<Item = (u64, RowSize)> {
        self.groups.iter().flat_map(|Group { pool, rows }| {
            rows.iter().map(|row| (row.id, RowSize { len: row.shell.len, capacity: pool.capacity }))
        })
    }

    pub fn nbytes(&self) -> usize {
        let pools = self.groups.iter().map(|group| group.pool.nbytes());
        pools.chain(self.states.iter().flatten().map(Array::nbytes)).sum()
    }

    /// The capacity that a row of `len` positions would get now.
    pub fn capacity_for(&self, len: i32) -> i32 {
        let wanted = len.saturating_add(self.slack + MIN_ROOM).max(self.min_capacity) as u32;
        let own = wanted.next_power_of_two().min(self.max_capacity as u32) as i32;
        let existing = self.groups.iter().map(|group| group.pool.capacity);
        // Taking the largest lets the smaller pools drain away.
        existing.filter(|&other| other / MAX_WASTE <= own).fold(own, i32::max)
    }

    /// Whether a row needs a larger capacity before the next pass.
    pub fn outgrows(&self, size: RowSize) -> bool {
        size.len + self.slack >= size.capacity
    }

    /// Copies a cache of one row in, with room for a text of `len` positions. Up to `spare_rows`
    /// more rows may be allocated for later.
    pub fn join(&mut self, id: u64, cache: &Cache, len: i32, spare_rows: i32) -> Result<()> {
        let capacity = self.capacity_for(len);
        let make = || {
            let pool = Pool::new(cache, capacity, self.slack, self.is_in_place)?;
            Ok(Group { pool, rows: Vec::new() })
        };
        let Group { pool, rows } =
            find_or_add(&mut self.groups, |group| group.pool.capacity == capacity, make)?;
        let used = rows.len() as i32;
        if used == pool.height {
            // With the same few heights on the way up and down, MLX can reuse the freed buffers.
            let round = (used as u32 + 1).next_power_of_two() as i32;
            pool.resize(round.min(used + 1 + spare_rows))?;
        }
        let place = (0..used).find(|&at| rows[at as usize].place != at).unwrap_or(used);
        let mut shell = cache.clone();
        shell.leave_in_place()?;
        if !cache.is_empty() {
            pool.write(place, cache.len, &contents_of(cache)?)?;
        }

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
        rows.insert(place as usize, Row { id, place, state_row: self.state_rows, shell });
        self.state_rows += 1;
        Ok(())
    }

    /// A cache of its own with the first positions of a row, whose tokens are `text`. That may leave
    /// out the last position, unless the model is recurrent. The copy may have yet to be computed.
    pub fn copy_out(&self, id: u64, text: &[u32]) -> Result<Cache> {
        let (group, index) = self.find(id)?;
        let Group { pool, rows } = &self.groups[group];
        let (mut cache, own) = (rows[index].shell.clone(), rows[index].state_row as i32);
        (cache.len, cache.tokens) = (text.len() as i32, text.to_vec());
        let contents = pool.read(rows[index].place, cache.len)?;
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
        Ok(cache)
    }

    /// Drops a row. One that `is_spoilt` may hold NaN.
    pub fn remove(&mut self, id: u64, is_spoilt: bool) -> Result<()> {
        let (index, row) = self.find(id)?;
        let group = &mut self.groups[index];
        let place = group.rows.remove(row).place;
        let Some(last) = group.rows.last().map(|row| row.place) else {
            self.groups.remove(index);
            if self.groups.is_empty() {
                self.clear();
            }
            return Ok(());
        };
        if is_spoilt {
            group.pool.erase(place)?;
        }
        let used = group.rows.len();
        if used * 4 <= group.pool.height as usize {
            group.shrink_to(used as i32 * 2)
        } else if last as usize >= used + MAX_GAPS {
            group.close_gaps()
        } else {
            Ok(())
        }
    }

    /// Frees the spare rows.
    pub fn shrink_to_fit(&mut self) -> Result<()> {
        for group in &mut self.groups {
            if group.pool.height > group.rows.len() as i32 {
                group.shrink_to(group.rows.len() as i32)?;
            }
        }
        self.order_states()?;
        eval(&self.states)
    }

    /// Computes the writes that joining and leaving have left to the next pass.
    pub fn eval(&self) -> Result<()> {
        self.groups.iter().try_for_each(|group| group.pool.eval())
    }

    /// Keeps `count` more of the positions that the last pass wrote to a row.
    pub fn advance(&mut self, id: u64, count: i32) -> Result<()> {
        let (group, index) = self.find(id)?;
        self.groups[group].rows[index].shell.len += count;
        Ok(())
    }

    /// Starts a pass of `tokens`, of which each row has as many as `counts` says. A recurrent model
    /// needs one for each row, and no padding.
    pub fn start_pass(&mut self, counts: &[i32], tokens: usize) -> Result<BatchPass<'_>> {
        self.order_states()?;
        BatchPass::new(spans_by_pool(&mut self.groups, counts), &mut self.states, tokens)
    }

    /// [`start_pass`](Self::start_pass) for a fused pass, which has no padding.
    pub fn in_place(&mut self, counts: &[i32]) -> Result<InPlace<'_>> {
        ensure!(self.is_in_place, InvalidArgument, "the batch is not written in place");
        self.order_states()?;
        let pools = spans_by_pool(&mut self.groups, counts).into_iter();
        let parts = pools.map(|(pool, spans)| Part { spans, blocks: pool.rows() }).collect();
        Ok(InPlace { parts, states: self.states.iter_mut().map(Some).collect(), after: None })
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

/// The pools whose rows have tokens, if each row has as many as `counts` says.
fn spans_by_pool<'a>(groups: &'a mut [Group], counts: &[i32]) -> Vec<(&'a mut Pool, Vec<Span>)> {
    let mut counts = counts.iter().copied();
    let pools = groups.iter_mut().map(|Group { pool, rows }| {
        let span = |(row, count): (&Row, _)| Span {
            row: row.place,
            len: row.shell.len,
            count,
            padding: 0,
        };
        let spans = rows.iter().zip(counts.by_ref()).map(span);
        (pool, Vec::from_iter(spans.filter(|span| span.count > 0)))
    });
    pools.filter(|(_, spans)| !spans.is_empty()).collect()
}

impl Group {
    /// Moves the last rows into the gaps.
    fn close_gaps(&mut self) -> Result<()> {
        let Self { pool, rows } = self;
        let mut moves = Vec::new();
        for place in 0..rows.len() {
            if rows[place].place != place as i32 {
                rows[place..].rotate_right(1);
                let (row, place) = (&mut rows[place], place as i32);
                let from = std::mem::replace(&mut row.place, place);
                moves.push((place, row.shell.len, pool.read(from, row.shell.len)?));
            }
        }
        moves.iter().try_for_each(|(.., contents)| eval(contents))?;
        moves.iter().try_for_each(|(place, len, contents)| pool.write(*place, *len, contents))
    }

    fn shrink_to(&mut self, height: i32) -> Result<()> {
        self.close_gaps()?;
        self.pool.resize(height)
    }
}
