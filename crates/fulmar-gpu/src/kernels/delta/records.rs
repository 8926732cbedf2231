//! The projected rows that a segment needs, numbered from `taps - 1` before the first that it applies. The earliest
//! are in its slot, and the rest are the step's own. `at` is where the segment starts in `meta`.

use super::Delta;
use crate::kernels::meta::segment;
use cubecl::prelude::*;

/// Where a word of row `index` belongs in the segment's `FROM` or `TO` slot.
#[cube]
pub fn place(
    meta: &[u32],
    at: usize,
    slot: u32,
    index: usize,
    word: usize,
    #[comptime] delta: Delta,
) -> usize {
    let record = (meta[at + segment::SETTLED] as usize + index) % comptime!(delta.ring());
    slot as usize * comptime!(delta.slot_words())
        + record * comptime!(delta.row_words())
        + comptime!(delta.records_at())
        + word
}

/// One word of row `index` if that is in the slot; else zero. Only earlier steps wrote it, so this need not wait.
#[cube]
pub fn recorded(
    meta: &[u32],
    at: usize,
    slots: &[u32],
    index: usize,
    word: usize,
    #[comptime] delta: Delta,
) -> u32 {
    let from = meta[at + segment::FROM];
    let present = from != segment::FRESH && index < stored(meta, at, delta);
    select(present, slots[select(present, place(meta, at, from, index, word, delta), 0usize)], 0u32)
}

/// Where that word is among the step's own rows, and a mask of whether it is there.
#[cube]
pub fn fresh(meta: &[u32], at: usize, index: usize, word: usize, #[comptime] delta: Delta) -> (usize, u32) {
    let stored = stored(meta, at, delta);
    let row = meta[at + segment::FIRST_ROW] as usize + max(index, stored) - stored;
    (row * comptime!(delta.row_words()) + word, select(index >= stored, u32::MAX, 0u32))
}

/// Saves one word, if rows have it, of each record that the next segment may need.
#[cube]
pub fn save(
    meta: &[u32],
    at: usize,
    projected: &[u32],
    slots: &mut [u32],
    word: usize,
    #[comptime] delta: Delta,
) {
    let len = (meta[at + segment::ACCEPTED] + meta[at + segment::ROWS]) as usize;
    if word < comptime!(delta.row_words()) {
        for index in len - meta[at + segment::TENTATIVE] as usize..len + comptime!(delta.taps - 1) {
            let own = fresh(meta, at, index, word, delta);
            slots[place(meta, at, meta[at + segment::TO], index, word, delta)] =
                recorded(meta, at, &*slots, index, word, delta) | projected[own.0] & own.1;
        }
    }
}

#[cube]
fn stored(meta: &[u32], at: usize, #[comptime] delta: Delta) -> usize {
    meta[at + segment::ACCEPTED] as usize + comptime!(delta.taps - 1)
}
