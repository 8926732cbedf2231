//! Where the words of the per-step buffer lie. The host writes it; kernels only read it.

/// The header: two counts, then where the rows and the picks start.
pub const ROWS: usize = 0;
pub const PICKS: usize = 1;
pub const ROWS_AT: usize = 2;
pub const PICKS_AT: usize = 3;
/// Words between one head's biases and the next's, and between one row's and the next's.
pub const MASK_HEAD: usize = 4;
pub const MASK_ROW: usize = 5;
/// With recurrent layers, where the [`segment`]s start, and the list of rows that they apply: a count, and
/// then for each row where its segment starts.
pub const SEGMENTS_AT: usize = 6;
pub const APPLIED_AT: usize = 7;
pub const HEADER: usize = 8;

/// The rows of one segment that a workgroup attends together. Bands follow the header.
pub mod band {
    pub const FIRST_ROW: usize = 0;
    pub const ROWS: usize = 1;
    /// The first row's cache position.
    pub const POSITION: usize = 2;
    pub const DROPPED: usize = 3;
    /// Where the segment's page table starts. Entry `page * pools + pool` is a page number.
    pub const TABLE: usize = 4;
    /// The last key that any row sees. Row `i` sees up to its position, `POSITION + i`, or this.
    pub const LAST: usize = 5;
    /// With a mask, where the first row's biases start.
    pub const MASK: usize = 6;
    /// The segment's last key.
    pub const END: usize = 7;
    pub const WORDS: usize = 8;
}

/// A segment *applies* the accepted rows in its slot, and then its own.
pub mod segment {
    pub const FIRST_ROW: usize = 0;
    pub const ROWS: usize = 1;
    /// A slot, or [`FRESH`] at the start of a sequence.
    pub const FROM: usize = 2;
    pub const ACCEPTED: usize = 3;
    pub const TO: usize = 4;
    pub const TENTATIVE: usize = 5;
    /// Its first row among all that are applied.
    pub const FIRST_APPLIED: usize = 6;
    /// The tokens that the slot's state has absorbed.
    pub const SETTLED: usize = 7;
    pub const WORDS: usize = 8;
    pub const FRESH: u32 = u32::MAX;
}

pub mod row {
    /// A token id, or [`PICKED`] plus the index of a pick of the previous step.
    pub const TOKEN: usize = 0;
    pub const POSITION: usize = 1;
    pub const DROPPED: usize = 2;
    pub const TABLE: usize = 3;
    pub const WORDS: usize = 4;
    pub const PICKED: u32 = 1 << 31;
}

pub mod pick {
    pub const ROW: usize = 0;
    pub const TEMPERATURE: usize = 1;
    pub const TOP_K: usize = 2;
    pub const TOP_P: usize = 3;
    pub const MIN_P: usize = 4;
    pub const REPETITION: usize = 5;
    pub const PRESENCE: usize = 6;
    pub const FREQUENCY: usize = 7;
    /// Two words.
    pub const KEY: usize = 8;
    /// Where `(token, bias)` pairs start, and in the next word their number.
    pub const BIAS: usize = 10;
    /// Where `(token, times generated)` pairs start, and in the next word their number.
    pub const SEEN: usize = 12;
    /// Where a bit per token starts, or 0 when all are allowed.
    pub const ALLOWED: usize = 14;
    /// With penalties, the row's token word if that names a pick; otherwise 0.
    pub const OWN: usize = 15;
    pub const WORDS: usize = 16;
}
