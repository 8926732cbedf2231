//! Feeds numbered sequences of random tokens to a device and keeps their logits.

use super::{Case, Verdict, close, worst};
use crate::{
    CacheFormat, Device, Draft, Executor, Layout, LoadOptions, PAGE, PageCopy, Phase, Pick, Picked, Plan,
    Segment, Shortlist, Slots, Step, Token, random::mix, reference::Reference,
};
use std::collections::BTreeMap;

/// Longer than any sequence that a case feeds.
const CONTEXT: usize = 2048;
/// Never written, so reading it finds poison.
const UNUSED_PAGE: u32 = 0;
const UNUSED_SLOT: u32 = 0;

/// Logits by sequence, position and whether they were decoded.
pub type Logits = BTreeMap<(usize, usize, bool), Vec<f32>>;

#[derive(Clone, Default)]
struct Sequence {
    len: usize,
    dropped: usize,
    /// Per pool.
    pages: Vec<Vec<u32>>,
    /// Where its state is, unless it has no rows yet.
    slot: Option<u32>,
    /// Whether another sequence starts from that slot too.
    forked: bool,
    /// The tentative rows in it that stand.
    accepted: usize,
}

pub struct Script {
    plan: Plan,
    executor: Box<dyn Executor>,
    /// Rows in a prefill step, and rows in a decode step.
    limits: (usize, usize),
    sequences: BTreeMap<usize, Sequence>,
    /// The count of pages handed out in each pool, and then of slots.
    allocated: Vec<u32>,
    copies: Vec<PageCopy>,
    pub logits: Logits,
}

impl Script {
    pub fn load(device: &dyn Device, plan: &Plan, cache: CacheFormat) -> Result<Self, String> {
        let options = LoadOptions { cache, poison: true, ..LoadOptions::new(CONTEXT) };
        let executor = device.load(plan, &options, &|_, _| ()).map_err(|error| error.to_string())?;
        let capacity = executor.capacity();
        Ok(Self {
            plan: plan.clone(),
            executor,
            limits: (capacity.prefill_rows, capacity.decode_rows),
            sequences: BTreeMap::new(),
            allocated: vec![0; plan.pools.len() + 1],
            copies: Vec::new(),
            logits: Logits::new(),
        })
    }

    /// The most rows in a decode step.
    pub fn decode_rows(&self) -> usize {
        self.limits.1
    }

    /// Extends each `(sequence, rows)`, in one step if the device takes that much.
    pub fn feed(&mut self, phase: Phase, work: &[(usize, usize)]) -> Verdict {
        let limit = if phase == Phase::Prefill { self.limits.0 } else { self.limits.1 };
        let (mut batch, mut room) = (Vec::new(), limit);
        for &(sequence, mut rows) in work {
            while rows > 0 {
                let taken = rows.min(room);
                batch.push((sequence, taken));
                (rows, room) = (rows - taken, room - taken);
                if room == 0 || batch.len() == self.limits.1 {
                    self.step(phase, &std::mem::take(&mut batch))?;
                    room = limit;
                }
            }
        }
        if batch.is_empty() { Ok(()) } else { self.step(phase, &batch) }
    }

    /// Decodes each `(sequence, known rows, guessed rows, right guesses)` in one step. The wrong guesses
    /// have other tokens, and are then taken back.
    pub fn verify(&mut self, work: &[(usize, usize, usize, usize)]) -> Verdict {
        let mut segments = Vec::new();
        for &(id, known, guessed, right) in work {
            let mut segment = self.segment(id, known + guessed);
            segment.slots.tentative = guessed;
            segment.tokens[known + right..].fill(Token::Known(7));
            segment.picks =
                (0..known + right).map(|row| Pick { row, logits: true, ..Pick::default() }).collect();
            let sequence = self.sequences.entry(id).or_default();
            (sequence.len, sequence.accepted) = (segment.start + known + right, right);
            segments.push((id, segment));
        }
        self.record(Phase::Decode, segments)
    }

    /// Runs the plan's drafter on each `(sequence, rows)` several times over, and then takes those rows
    /// back. Their logits are kept under the sequence's number plus 100, and a selector's query plus 200.
    pub fn draft(&mut self, work: &[(usize, usize)], passes: usize) -> Verdict {
        let lens: Vec<_> = work.iter().map(|(id, _)| self.sequences[id].len).collect();
        let kept: Vec<_> = work.iter().map(|(id, _)| self.sequences[id].pages.clone()).collect();
        for _ in 0..passes {
            let (mut segments, mut places) = (Vec::new(), Vec::new());
            for &(id, rows) in work {
                let picks = (0..rows).map(|row| Pick { row, logits: true, ..Pick::default() }).collect();
                let segment = Segment { picks, ..self.segment(id, rows) };
                places.extend((segment.start..segment.end()).map(|position| (id, position)));
                segments.push(segment);
            }
            let step = Step { drafts: true, ..Step::new(Phase::Decode, segments) };
            for ((id, position), picked) in places.into_iter().zip(self.run(&[step])?.concat()) {
                let logits = picked.logits.ok_or("a pick that asked for logits got none")?;
                if let Some(selector) = self.plan.draft.as_ref().and_then(Draft::selector) {
                    let listed = picked.shortlist.ok_or("a drafter with a selector gave no shortlist")?;
                    if listed
                        != Shortlist::new(
                            (0..).zip(logits.iter().copied()),
                            selector.candidates,
                            &listed.query,
                        )
                    {
                        return Err(format!("{:?} are not the highest logits", listed.candidates));
                    }
                    self.logits.insert((id + 200, position, true), listed.query);
                }
                self.logits.insert((id + 100, position, true), logits);
            }
        }
        for ((&(id, _), len), kept) in work.iter().zip(lens).zip(kept) {
            let sequence = self.sequences.entry(id).or_default();
            sequence.len = len;
            sequence
                .pages
                .iter_mut()
                .zip(kept)
                .for_each(|(pages, kept)| pages[..kept.len()].copy_from_slice(&kept));
        }
        Ok(())
    }

    /// Drops a sequence's second page as a rolling context does: the first is copied with its keys
    /// turned a page further, and later rows rotate as if nothing had gone.
    pub fn roll(&mut self, id: usize) {
        for pool in 0..self.plan.pools.len() {
            let to = self.allocate(pool);
            let pages = &mut self.sequences.entry(id).or_default().pages[pool];
            self.copies.push(PageCopy { pool, from: pages.remove(0), to, turn: PAGE });
            pages[0] = to;
        }
        self.sequences.entry(id).and_modify(|sequence| sequence.len -= PAGE);
        self.skip(id, PAGE);
    }

    /// Rotates a sequence's later rows `positions` further.
    pub fn skip(&mut self, id: usize, positions: usize) {
        self.sequences.entry(id).or_default().dropped += positions;
    }

    /// Starts sequence `to` from `from`, sharing its state and its full pages, and copying its last page.
    pub fn fork(&mut self, from: usize, to: usize) {
        self.sequences.entry(from).or_default().forked = true;
        let mut sequence = self.sequences[&from].clone();
        for (pool, pages) in sequence.pages.iter_mut().enumerate() {
            let (last, to) = (pages.len() - 1, self.allocate(pool));
            self.copies.push(PageCopy { pool, from: std::mem::replace(&mut pages[last], to), to, turn: 0 });
        }
        self.sequences.insert(to, sequence);
    }

    /// The next `rows` of a sequence, without picks.
    pub fn segment(&mut self, id: usize, rows: usize) -> Segment {
        let mut sequence = self.sequences.remove(&id).unwrap_or_default();
        let (start, dropped) = (sequence.len, sequence.dropped);
        sequence.len += rows;
        sequence.pages.resize(self.plan.pools.len(), Vec::new());
        for (pool, pages) in sequence.pages.iter_mut().enumerate() {
            pages.resize_with(sequence.len.div_ceil(PAGE), || self.allocate(pool));
            let hidden = self.plan.pools[pool].window.map_or(0, |window| (start + 1).saturating_sub(window));
            pages[..hidden / PAGE].fill(UNUSED_PAGE);
        }
        let token = |row| mix((id << 24 | (start + dropped + row)) as u64) % self.plan.embedding.rows as u64;
        let tokens = (0..rows).map(|row| Token::Known(token(row) as u32)).collect();
        let own = sequence.slot.filter(|_| !std::mem::take(&mut sequence.forked));
        let to = own.unwrap_or_else(|| self.allocate(self.plan.pools.len()));
        let (from, accepted) = (sequence.slot.replace(to), std::mem::take(&mut sequence.accepted));
        let slots = Slots { from: from.unwrap_or(UNUSED_SLOT), accepted, to, tentative: 0 };
        let segment =
            Segment { tokens, start, dropped, pages: sequence.pages.clone(), slots, picks: Vec::new() };
        self.sequences.insert(id, sequence);
        segment
    }

    /// Runs steps with as many queued at once as the device allows.
    pub fn run(&mut self, steps: &[Step]) -> Result<Vec<Vec<Picked>>, String> {
        let mut results = Vec::new();
        let queue = self.executor.capacity().queue;
        for (index, step) in steps.iter().enumerate() {
            self.executor.submit(step).map_err(|error| error.to_string())?;
            let left_queued = if index + 1 == steps.len() { 0 } else { queue - 1 };
            while index + 1 - results.len() > left_queued {
                let picked = self.executor.collect().map_err(|error| error.to_string())?;
                let asked = steps[results.len()].picks().count();
                if picked.len() != asked {
                    return Err(format!("{} answers to {asked} picks", picked.len()));
                }
                results.push(picked);
            }
        }
        Ok(results)
    }

    /// Pages come out of order, and the highest so far keeps rising.
    fn allocate(&mut self, pool: usize) -> u32 {
        let count = self.allocated[pool];
        self.allocated[pool] += 1;
        1 + count / 8 * 8 + (count * 5 + 3 + pool as u32) % 8
    }

    /// Picks each segment's last row, and as many others as the device allows.
    fn step(&mut self, phase: Phase, batch: &[(usize, usize)]) -> Verdict {
        let share = if phase == Phase::Decode { usize::MAX } else { self.limits.1 / batch.len() };
        let mut segments = Vec::new();
        for &(id, rows) in batch {
            let mut segment = self.segment(id, rows);
            // An odd stride visits every place in a tile.
            let stride = rows.div_ceil(share) | 1;
            for row in ((rows - 1) % stride..rows).step_by(stride) {
                segment.picks.push(Pick { row, logits: true, ..Pick::default() });
            }
            segments.push((id, segment));
        }
        self.record(phase, segments)
    }

    /// Runs a step of these sequences' segments, and keeps the logits of their picks.
    fn record(&mut self, phase: Phase, segments: Vec<(usize, Segment)>) -> Verdict {
        let mut places = Vec::new();
        for (id, segment) in &segments {
            let first = segment.start + segment.dropped;
            places.extend(segment.picks.iter().map(|pick| (*id, first + pick.row, phase == Phase::Decode)));
        }
        let segments = segments.into_iter().map(|(_, segment)| segment).collect();
        let step = Step { copies: std::mem::take(&mut self.copies), ..Step::new(phase, segments) };
        for (place, picked) in places.into_iter().zip(self.run(&[step])?.concat()) {
            self.logits.insert(place, picked.logits.ok_or("a pick that asked for logits got none")?);
        }
        Ok(())
    }
}

/// A case that plays a script on the device and on the reference, and compares their logits.
pub fn compare(
    name: impl Into<String>,
    plan: Plan,
    cache: CacheFormat,
    play: impl Fn(&mut Script) -> Verdict + Send + Sync + 'static,
) -> Case {
    Case::new(name, move |device| {
        let mut actual = Script::load(device, &plan, cache)?;
        let mut expected = Script { limits: actual.limits, ..Script::load(&Reference, &plan, cache)? };
        play(&mut actual)?;
        play(&mut expected)?;
        let tolerance = tolerance(&plan, cache);
        let rows = actual.logits.iter();
        worst(rows.map(|(key, row)| (place(key), close(row, &expected.logits[key], tolerance))))
    })
}

pub fn place(&(sequence, position, decoded): &(usize, usize, bool)) -> String {
    format!("sequence {sequence} position {position} ({})", if decoded { "decode" } else { "prefill" })
}

/// About twice the worst error that rounding causes: bf16 everywhere, 8-bit activations beside
/// quantised weights, and the cache's own format.
pub fn tolerance(plan: &Plan, cache: CacheFormat) -> f64 {
    let quantised = plan.products().any(|matrix| matches!(matrix.layout, Layout::Quant(_)));
    match cache {
        CacheFormat::Fp8 => 0.16,
        CacheFormat::Q8 => 0.05,
        CacheFormat::Auto | CacheFormat::Bf16 if quantised => 0.05,
        CacheFormat::Auto | CacheFormat::Bf16 => 0.025,
    }
}
