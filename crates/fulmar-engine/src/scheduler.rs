//! Decides what each step runs. Sequences and page counts go in; steps come out.

use crate::{
    EngineError, Finish, Settings, Stats,
    draft::{Costs, Round},
    pages::{Allocators, Pages},
    sequence::{Ending, Part, Sequence},
    state::State,
};
use fulmar_core::{Capacity, PAGE, Phase, Picked, Step, host};
use std::{collections::VecDeque, time::Instant};

/// With more streams than this, a step is busy enough without drafts, and none waits for another.
const FEW_STREAMS: usize = 4;
/// With this many requests waiting, throughput matters more than a running stream's pause.
const CROWD: usize = 8;

pub(crate) struct Scheduler {
    capacity: Capacity,
    memory: Allocators,
    /// The fewest rows that the rest of a long prompt can be given.
    least_chunk: usize,
    /// Per pool, the most pages that one sequence needs.
    pages_for_one: Vec<usize>,
    /// Both in order of arrival, and everything running arrived before everything waiting. So the
    /// oldest sequence is never preempted, and always gets on.
    running: Vec<(Id, Sequence)>,
    waiting: VecDeque<(Id, Sequence)>,
    arrivals: u64,
    /// The steps handed out and not yet committed, oldest first.
    queued: VecDeque<Queued>,
    /// When the device began the oldest of them.
    began: Instant,
    costs: Costs,
    last_phase: Phase,
    preemptions: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Id {
    arrival: u64,
    /// Among the sequences that arrived together.
    index: usize,
}

struct Queued {
    phase: Phase,
    drafts: bool,
    parts: Vec<(Id, Part)>,
}

struct OutOfPages;

impl Scheduler {
    pub fn new(settings: &Settings, capacity: Capacity) -> Result<Self, EngineError> {
        Ok(Self {
            memory: settings.allocators(&capacity)?,
            least_chunk: if settings.recurrent { PAGE } else { 1 },
            pages_for_one: settings.pages_for_one(settings.context, &capacity),
            began: Instant::now(),
            costs: Costs::new(capacity.decode_rows, settings.guesses),
            capacity,
            running: Vec::new(),
            waiting: VecDeque::new(),
            arrivals: 0,
            queued: VecDeque::new(),
            last_phase: Phase::Decode,
            preemptions: 0,
        })
    }

    pub fn add(&mut self, sequences: Vec<Sequence>) {
        self.arrivals += 1;
        let ids = (0..).map(|index| Id { arrival: self.arrivals, index });
        self.waiting.extend(ids.zip(sequences));
    }

    pub fn has_queued_step(&self) -> bool {
        !self.queued.is_empty()
    }

    /// The next step, unless there is no work or it has to wait for a queued step's results.
    ///
    /// Prefill and decoding take turns while both have work, unless all of it arrived together.
    pub fn next_step(&mut self) -> Option<Step> {
        self.drop_cancelled();
        // A picked token can only be named in the very next step, so at most two are queued.
        if self.queued.len() >= self.capacity.queue.min(2) {
            return None;
        }
        let draft = self.draft_step();
        if draft.is_some() || self.running.iter().any(|(_, sequence)| sequence.awaits_guesses()) {
            return draft;
        }
        let turns = match self.last_phase {
            Phase::Prefill if !self.arrived_together() => [Phase::Decode, Phase::Prefill],
            _ => [Phase::Prefill, Phase::Decode],
        };
        for phase in turns {
            if phase == Phase::Decode && self.order_drafts() {
                return self.draft_step();
            }
            let parts = loop {
                match self.choose(phase) {
                    Ok(parts) => break parts,
                    Err(OutOfPages) if self.has_queued_step() => return None,
                    Err(OutOfPages) => self.preempt(),
                }
            };
            if !parts.is_empty() {
                return Some(self.build(phase, parts));
            }
        }
        None
    }

    /// Takes the results of the oldest queued step. If it failed, so do its sequences and no others.
    pub fn commit(&mut self, results: Result<Vec<Picked>, EngineError>) {
        let Some(Queued { phase, drafts, parts }) = self.queued.pop_front() else { return };
        let at = Instant::now();
        let seconds = (at - std::mem::replace(&mut self.began, at)).as_secs_f32();
        let mut results = match results {
            Ok(results) => results,
            Err(error) => return self.fail(parts, &error),
        };
        if phase == Phase::Decode {
            self.costs.record(drafts, parts.iter().map(|(_, part)| part.rows.len()).sum(), seconds);
        }
        let mut results = &mut results[..];
        for (id, part) in parts {
            let own = results.split_off_mut(..part.picks).expect("an executor answers every pick");
            let Some(index) = self.find(id) else { continue };
            if drafts {
                self.running[index].1.take_guesses(own);
            } else if let Some(ending) = self.running[index].1.commit(&mut self.memory, &part, own, at) {
                self.finish(index, ending);
            }
        }
        self.update_masks();
    }

    fn update_masks(&mut self) {
        let due = self.running.iter_mut().enumerate().filter(|(_, (_, sequence))| sequence.needs_mask());
        let updated = host::map(due.collect(), |(index, (_, sequence))| (index, sequence.update_mask()));
        for (index, outcome) in updated.into_iter().rev() {
            if let Err(error) = outcome {
                self.finish(index, Err(error));
            }
        }
    }

    /// Fails the newest step, which the executor did not take.
    pub fn refuse(&mut self, error: &EngineError) {
        if let Some(step) = self.queued.pop_back() {
            self.fail(step.parts, error);
        }
    }

    pub fn stats(&self, peak_memory: u64) -> Stats {
        let total = |count: fn(&Pages) -> usize| {
            self.memory.pools.iter().chain([&self.memory.slots]).map(count).sum()
        };
        Stats {
            running: self.running.len(),
            waiting: self.waiting.len(),
            pages: total(Pages::limit),
            used_pages: total(Pages::used),
            cached_pages: total(Pages::idle),
            preemptions: self.preemptions,
            peak_memory,
        }
    }

    /// Whether the running sequences and the next in line are one batch, with no other stream to stall.
    fn arrived_together(&self) -> bool {
        let arrival = |sequence: Option<&(Id, Sequence)>| sequence.map(|(id, _)| id.arrival);
        arrival(self.running.first()) == arrival(self.waiting.front().or(self.running.last()))
    }

    /// Shares out one step's rows, oldest sequence first, and reserves their pages.
    fn choose(&mut self, phase: Phase) -> Result<Vec<(Id, Part)>, OutOfPages> {
        let Capacity { prefill_rows, decode_rows, .. } = self.capacity;
        let mut decoding = self.decoding();
        let drafting = phase == Phase::Decode && decoding <= FEW_STREAMS;
        let mut round = Round { rows: decoding, tokens: decoding as f32 };
        if drafting && self.worth_waiting(round) {
            return Ok(Vec::new());
        }
        let mut rows_left = match phase {
            Phase::Decode => decode_rows,
            // Running streams wait for a whole chunk between tokens, so it shrinks for them.
            Phase::Prefill if decoding > 0 && self.waiting.len() < CROWD && !self.arrived_together() => {
                (prefill_rows / 4).next_multiple_of(PAGE)
            }
            Phase::Prefill => prefill_rows,
        };
        let (mut parts, mut picks_left) = (Vec::new(), decode_rows);
        for index in 0.. {
            let admits = phase == Phase::Prefill && rows_left >= self.least_chunk;
            if rows_left == 0 || index == self.running.len() && !(admits && self.admit()) {
                break;
            }
            let (id, sequence) = &mut self.running[index];
            if sequence.phase() != phase {
                continue;
            }
            let mut share = rows_left;
            if phase == Phase::Decode {
                // Every later stream keeps a row.
                decoding -= 1;
                share -= decoding;
            }
            let Some(mut part) = sequence.offer(share, picks_left) else { continue };
            if drafting {
                let spare = share - part.rows.len();
                sequence.draft(&mut part, &self.costs, &mut round, spare);
            }
            sequence.cache.reserve(&mut self.memory, part.rows.end).ok_or(OutOfPages)?;
            rows_left -= part.rows.len();
            picks_left -= part.picks;
            parts.push((*id, part));
        }
        Ok(parts)
    }

    /// Whether a stream would miss the next step, or its chance to draft, by not waiting for its token.
    fn worth_waiting(&mut self, round: Round) -> bool {
        let spare = self.capacity.decode_rows - round.rows;
        self.running.iter_mut().any(|(_, sequence)| {
            sequence.is_awaiting()
                && (!sequence.can_run_ahead() || sequence.would_guess(&self.costs, round, spare))
        })
    }

    fn build(&mut self, phase: Phase, parts: Vec<(Id, Part)>) -> Step {
        let mut step = Step::new(phase, Vec::with_capacity(parts.len()));
        let mut picks = 0;
        for (id, part) in &parts {
            let index = self.find(*id).expect("chosen sequences are running");
            step.segments.push(self.running[index].1.segment(part, picks, &mut step.copies));
            picks += part.picks;
        }
        self.last_phase = phase;
        self.enqueue(step, parts)
    }

    fn enqueue(&mut self, step: Step, parts: Vec<(Id, Part)>) -> Step {
        if self.queued.is_empty() {
            self.began = Instant::now();
        }
        self.queued.push_back(Queued { phase: step.phase, drafts: step.drafts, parts });
        step
    }

    fn decoding(&self) -> usize {
        self.running.iter().filter(|(_, sequence)| sequence.phase() == Phase::Decode).count()
    }

    /// Has the plan's own drafter guess for the streams where that pays. Returns whether there are any.
    fn order_drafts(&mut self) -> bool {
        if !self.running.iter().any(|(_, sequence)| sequence.has_own_drafter()) {
            return false;
        }
        let decoding = self.decoding();
        let mut round = Round { rows: decoding, tokens: decoding as f32 };
        if !(1..=FEW_STREAMS).contains(&decoding) || self.worth_waiting(round) {
            return false;
        }
        let (spare, mut ordered) = (self.capacity.decode_rows / decoding - 1, false);
        for (_, sequence) in &mut self.running {
            ordered |= sequence.order_guesses(&mut self.memory, &self.costs, &mut round, spare);
        }
        ordered
    }

    /// The next pass of that drafter, if any guesses are still to be made.
    fn draft_step(&mut self) -> Option<Step> {
        let mut step = Step { drafts: true, ..Step::new(Phase::Decode, Vec::new()) };
        let parts =
            self.running.iter_mut().filter_map(|(id, sequence)| Some((*id, sequence.add_to(&mut step)?)));
        let parts: Vec<_> = parts.collect();
        (!parts.is_empty()).then(|| self.enqueue(step, parts))
    }

    /// Starts the first waiting sequence, if there are pages and slots for it and for all that already
    /// run, and no snapshot for it is about to be taken.
    fn admit(&mut self) -> bool {
        let Some(next) = self.waiting.front() else { return false };
        let fits = |(index, pool): (usize, &Pages)| {
            let lacks = |(_, sequence): &(Id, Sequence)| {
                sequence
                    .pages_wanted()
                    .min(self.pages_for_one[index])
                    .saturating_sub(sequence.cache.held(index))
            };
            pool.used() + self.running.iter().chain([next]).map(lacks).sum::<usize>() <= pool.limit()
        };
        let Allocators { pools, slots } = &self.memory;
        let states =
            self.running.iter().chain([next]).filter_map(|(_, sequence)| sequence.cache.state.as_ref());
        // The newcomer may also hold on to a snapshot.
        let wanted = states.map(State::lacks).sum::<usize>() + usize::from(next.1.cache.state.is_some());
        let room = self.running.len() < self.capacity.decode_rows
            && pools.iter().enumerate().all(fits)
            && slots.used() + wanted <= slots.limit()
            && !self.running.iter().any(|(_, sequence)| next.1.cache.awaits(&sequence.cache));
        let Some((id, mut sequence)) = self.waiting.pop_front_if(|_| room) else { return false };
        sequence.admit(&mut self.memory);
        self.running.push((id, sequence));
        true
    }

    /// Sends the youngest sequence back to the queue, to be recomputed.
    fn preempt(&mut self) {
        let youngest = self.running.pop().filter(|_| !self.running.is_empty());
        let (id, mut sequence) = youngest.expect("the pools always hold one sequence");
        sequence.preempt(&mut self.memory);
        self.waiting.push_front((id, sequence));
        self.preemptions += 1;
    }

    fn drop_cancelled(&mut self) {
        self.waiting.retain(|(_, sequence)| !sequence.outbox.is_closed());
        while let Some(index) = self.running.iter().position(|(_, sequence)| sequence.outbox.is_closed()) {
            self.finish(index, Ok(Finish::Cancelled));
        }
    }

    fn fail(&mut self, parts: Vec<(Id, Part)>, error: &EngineError) {
        for (id, _) in parts {
            if let Some(index) = self.find(id) {
                self.finish(index, Err(error.clone()));
            }
        }
    }

    /// A queued step may still write the pages that this frees. That is harmless, since steps run in
    /// order and their next owner writes each row before reading it.
    fn finish(&mut self, index: usize, ending: Ending) {
        let (_, mut sequence) = self.running.remove(index);
        sequence.cache.clear(&mut self.memory);
        sequence.outbox.end(ending);
    }

    fn find(&self, id: Id) -> Option<usize> {
        self.running.binary_search_by_key(&id, |(id, _)| *id).ok()
    }
}
