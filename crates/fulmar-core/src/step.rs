//! One run of a plan: a ragged batch of rows over a paged cache.

use crate::{Logprobs, Sampling, Shortlist, host};
use std::sync::Arc;

/// Tokens per cache page.
pub const PAGE: usize = 64;
/// The most tentative rows in a segment; see [`Slots`].
pub const TENTATIVE: usize = 15;

/// The work of one forward pass.
///
/// Invariant: a row's results depend only on its own sequence and on the [`Phase`] in which it and
/// each earlier row were computed. They are bit-identical however rows are grouped into segments
/// and steps, and whichever pages and slots hold them. With recurrent layers, this holds as long as
/// prefill segments start at multiples of [`PAGE`]; others are computed too, but may round differently.
#[derive(Clone, Debug)]
pub struct Step {
    pub phase: Phase,
    /// Runs the plan's [`Draft`](crate::Draft) instead of its model. Only when decoding.
    pub drafts: bool,
    /// Done before the pass.
    pub copies: Vec<PageCopy>,
    /// At most one per sequence, none of them empty.
    pub segments: Vec<Segment>,
}

/// Which kernels run. The two may round differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Phase {
    /// Many rows, bound by arithmetic.
    Prefill,
    /// A few rows per sequence, bound by memory.
    Decode,
}

/// Consecutive rows of one sequence.
#[derive(Clone, Debug, Default)]
pub struct Segment {
    pub tokens: Vec<Token>,
    /// Tokens already in the cache; row `i` takes cache position `start + i`.
    pub start: usize,
    /// Added to cache positions before rotation: the count of tokens that a rolling context dropped.
    pub dropped: usize,
    /// Per pool, the page that holds positions `i * PAGE..(i + 1) * PAGE`, up to the last row's.
    /// Entries wholly before the first row's window are never read. Beyond the sequence's end a page
    /// may hold anything, NaN included.
    pub pages: Vec<Vec<u32>>,
    /// Ignored unless the plan has recurrent layers.
    pub slots: Slots,
    /// In increasing order of row.
    pub picks: Vec<Pick>,
}

/// Where a segment's recurrent state comes from and goes to. A *slot* holds the state of every
/// recurrent layer after some row of one sequence.
///
/// A snapshot is a slot that is no longer written: any number of segments may start from it. No
/// segment reads or writes a slot that another in its step writes.
///
/// A draft's rows are *tentative*. They are computed like any others, but the slot keeps the state from
/// before them, with enough of their inputs to apply them later. The next segment says how many stand.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slots {
    /// Left unchanged unless it is also `to`. Not read if the segment starts at 0, where state is zero.
    pub from: u32,
    /// How many of the tentative rows in `from` to apply first. Only when decoding.
    pub accepted: usize,
    pub to: u32,
    /// How many of the segment's last rows are tentative: not all, and at most [`TENTATIVE`]. Only when
    /// decoding.
    pub tentative: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    /// An id below the vocabulary size.
    Known(u32),
    /// The result of this pick, counted across segments, of the step submitted just before. It lets
    /// a step start before the host has seen that token. If the pick failed, token 0 stands in.
    Picked(usize),
}

/// Asks for the token that follows one row.
#[derive(Clone, Debug, Default)]
pub struct Pick {
    /// Index into [`Segment::tokens`].
    pub row: usize,
    pub sampling: Sampling,
    /// Keys the random noise, with the seed: the index in its sequence of the token being chosen.
    pub counter: u64,
    /// The tokens that penalties apply to, in increasing order of id; empty without penalties. If the
    /// row's own token is [`Token::Picked`], it counts as generated once more than this says.
    pub seen: Vec<Seen>,
    /// Added to logits, in increasing order of id with no id twice. Negative infinity bans a token.
    pub bias: Vec<(u32, f32)>,
    /// Bit `id % 32` of word `id / 32` allows a token. Ids past the end are banned.
    pub allowed: Option<Arc<[u32]>>,
    /// Whether to return the row's logits, as they were before bias and penalties.
    pub logits: bool,
    /// Returns the token's log-probability, with this many of the likeliest tokens.
    pub logprobs: Option<usize>,
}

/// A token that occurs in a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Seen {
    pub token: u32,
    /// Times it was generated; 0 if it is only in the prompt.
    pub generated: u32,
}

/// The answer to a [`Pick`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Picked {
    /// `None` if a logit was not finite, or no token was allowed.
    pub token: Option<u32>,
    pub logits: Option<Vec<f32>>,
    pub logprobs: Option<Logprobs>,
    /// In a drafting step, if the drafter has a selector.
    pub shortlist: Option<Shortlist>,
}

/// Copies a page to another in every layer of a pool, turning its keys `turn` positions further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageCopy {
    pub pool: usize,
    pub from: u32,
    pub to: u32,
    pub turn: usize,
}

impl Step {
    pub fn new(phase: Phase, segments: Vec<Segment>) -> Self {
        Self { phase, drafts: false, copies: Vec::new(), segments }
    }

    pub fn rows(&self) -> usize {
        self.segments.iter().map(|segment| segment.tokens.len()).sum()
    }

    pub fn picks(&self) -> impl Iterator<Item = &Pick> {
        self.segments.iter().flat_map(|segment| &segment.picks)
    }
}

impl Pick {
    pub fn reads_logits(&self) -> bool {
        self.logits || self.logprobs.is_some()
    }

    /// Adds what was asked for to a token. `logits` may be empty unless the pick [reads](Self::reads_logits) them.
    pub fn answer(&self, token: Option<u32>, logits: &[f32]) -> Picked {
        Picked {
            token,
            logits: self.logits.then(|| logits.to_vec()),
            logprobs: token.zip(self.logprobs).map(|(token, count)| Logprobs::new(logits, token, count)),
            shortlist: None,
        }
    }

    /// Answers a step's picks, given the token and the logits of each by its number. Those that read
    /// logits are done in parallel, and no others are looked up.
    pub fn answer_all<'a>(
        picks: &[Self],
        token: impl Fn(usize) -> Option<u32>,
        logits: impl Fn(usize) -> &'a [f32] + Sync,
    ) -> Vec<Picked> {
        let bare = |index| Picked { token: token(index), ..Picked::default() };
        let mut answers: Vec<_> = (0..picks.len()).map(bare).collect();
        let reading = picks.iter().zip(&mut answers).enumerate().filter(|(_, (pick, _))| pick.reads_logits());
        host::map(reading.collect(), |(index, (pick, out))| *out = pick.answer(out.token, logits(index)));
        answers
    }
}

impl Segment {
    /// The sequence's length once these rows are cached.
    pub fn end(&self) -> usize {
        self.start + self.tokens.len()
    }
}
