//! A job in progress: which rows it runs next, and what its results mean.

mod guessing;

use crate::{
    EngineError, Finish, Job, Output, Sampled, Settings, cache::Cache, draft::Own, pages::Allocators,
    stream::Outbox,
};
use fulmar_core::{PAGE, PageCopy, Phase, Pick, Picked, Sampling, Seen, Segment, Slots, Token};
use std::{hash::RandomState, iter::zip, ops::Range, sync::Arc, time::Instant};

/// Prompt rows always run as [`Phase::Prefill`] and generated ones as [`Phase::Decode`], even when
/// they are recomputed after preemption, because the two phases may round differently.
pub(crate) struct Sequence {
    pub outbox: Outbox,
    pub cache: Cache,
    /// Its prompt has moved to `tokens`.
    job: Job,
    /// The prompt, then the reply so far.
    tokens: Vec<u32>,
    prompt: usize,
    /// The length at which it finishes.
    end: usize,
    vocabulary: usize,
    /// Rows in the cache or in queued steps. When it equals `tokens.len()`, the newest queued step is
    /// choosing the next token, as its pick number `pick`.
    queued: usize,
    pick: usize,

    /// Prompt rows reported so far, and those found in the prefix cache; `None` until first admitted.
    reported: Option<(usize, usize)>,
    /// The tokens that a penalty changes.
    seen: Vec<Seen>,
    allowed: Mask,
    /// Whether `allowed` is from before the last token.
    outdated: bool,
    /// Whether any constraint can be tried on guesses.
    may_guess: bool,
    own: Option<Own>,
}

type Mask = Option<Arc<[u32]>>;

/// A sequence's share of a step.
#[derive(Default)]
pub(crate) struct Part {
    pub rows: Range<usize>,
    /// How many of the last rows have a pick.
    pub picks: usize,
    /// The tokens of the last rows, when those are a draft.
    guesses: Vec<Token>,
    /// With a constraint, what it allows after each of them.
    masks: Vec<Mask>,
}

/// Why a sequence ends.
pub(crate) type Ending = Result<Finish, EngineError>;

impl Sequence {
    pub fn new(
        mut job: Job,
        settings: &Settings,
        hasher: &RandomState,
        outbox: Outbox,
    ) -> Result<Self, EngineError> {
        job.prepare(settings)?;
        let cache = Cache::new(&job, settings, hasher);
        let tokens = std::mem::take(&mut job.prompt);
        let prompt = tokens.len();
        let end = prompt.saturating_add(job.max_tokens).min(if job.rolling {
            usize::MAX
        } else {
            settings.context
        });
        let mut seen = Vec::new();
        if job.sampling.repetition_penalty != 1.0 {
            seen.extend(tokens.iter().map(|&token| Seen { token, generated: 0 }));
            seen.sort_unstable_by_key(|seen| seen.token);
            seen.dedup();
        }
        let mut sequence = Self {
            outbox,
            cache,
            may_guess: job.constraint.as_ref().is_none_or(|constraint| constraint.fork().is_some()),
            own: settings.draft.as_ref().map(|draft| Own::new(draft.guessing.clone())),
            job,
            tokens,
            prompt,
            end,
            vocabulary: settings.vocabulary,
            queued: 0,
            pick: 0,
            reported: None,
            seen,
            allowed: None,
            outdated: true,
        };
        sequence.update_mask().map(|()| sequence)
    }

    /// The pages per pool that it is about to need, windows aside: its tokens', and room to go on.
    pub fn pages_wanted(&self) -> usize {
        self.end.min(self.tokens.len() + PAGE).div_ceil(PAGE)
    }

    pub fn phase(&self) -> Phase {
        if self.queued < self.prompt { Phase::Prefill } else { Phase::Decode }
    }

    pub fn admit(&mut self, memory: &mut Allocators) {
        self.queued = self.cache.attach(memory, self.prompt);
        if self.reported.is_none() {
            self.reported = Some((self.queued, self.queued));
            self.outbox.send(Output::Prompt { done: self.queued, cached: self.queued, at: Instant::now() });
        }
    }

    /// No queued step may hold its rows.
    pub fn preempt(&mut self, memory: &mut Allocators) {
        self.cache.clear(memory);
        self.queued = 0;
    }

    /// Whether its next row depends on a token that a queued step is choosing.
    pub fn is_awaiting(&self) -> bool {
        self.queued >= self.tokens.len()
    }

    /// Whether that row can be queued without the host seeing the token, which sets any mask.
    pub fn can_run_ahead(&self) -> bool {
        self.queued == self.tokens.len() && self.queued + 1 < self.end && self.job.constraint.is_none()
    }

    /// What it could run now, in a step with this many `rows` and `picks` left.
    pub fn offer(&self, rows: usize, picks: usize) -> Option<Part> {
        let ready = match self.phase() {
            _ if self.outbox.is_ahead() || picks == 0 => self.queued,
            Phase::Prefill => self.prompt,
            Phase::Decode => self.tokens.len() + usize::from(self.can_run_ahead()),
        };
        let rows = if self.job.prompt_logits { rows.min(picks) } else { rows };
        let mut rows = self.queued..ready.min(self.queued + rows).min(self.cache.segment_limit(self.queued));
        if self.cache.state.is_some() && rows.end < self.prompt {
            // Recurrent layers round the same way only if a prompt is cut between pages.
            rows.end -= rows.end % PAGE;
        }
        // A row has a pick if it is to report logits, or its successor is to be generated.
        let reported = self.reported.map_or(0, |(done, _)| done);
        let first_picked = match self.end > self.prompt {
            _ if self.job.prompt_logits && reported < self.prompt => reported,
            true => self.tokens.len() - 1,
            false => rows.end,
        };
        let picks = rows.end.saturating_sub(rows.start.max(first_picked));
        (!rows.is_empty()).then_some(Part { rows, picks, ..Part::default() })
    }

    /// Queues an offered part whose pages are reserved. Its picks are numbered from `first_pick`.
    pub fn segment(&mut self, part: &Part, first_pick: usize, copies: &mut Vec<PageCopy>) -> Segment {
        let (rows, known) = (part.rows.clone(), self.tokens.len());
        let guess = |row: usize| part.guesses.get(row - known).copied().unwrap_or(Token::Picked(self.pick));
        let token = |row: usize| self.tokens.get(row).map_or_else(|| guess(row), |&id| Token::Known(id));
        let seen = |row: usize| {
            let mut seen = self.seen.clone();
            let guessed = part.guesses.iter().take((row + 1).saturating_sub(known));
            guessed.filter_map(known_id).for_each(|id| count(&mut seen, id, &self.job.sampling));
            seen
        };
        let pick = |row: usize| Pick {
            row: row - rows.start,
            sampling: self.job.sampling,
            counter: row as u64 + 1,
            seen: seen(row),
            bias: self.job.bias.clone(),
            allowed: row
                .checked_sub(known)
                .and_then(|guess| part.masks.get(guess))
                .unwrap_or(&self.allowed)
                .clone(),
            logits: self.job.prompt_logits && row < self.prompt,
            logprobs: self.job.logprobs.filter(|_| row + 1 >= self.prompt),
        };
        let tokens = rows.clone().map(token).collect();
        let picks: Vec<_> = (rows.end - part.picks..rows.end).map(pick).collect();
        self.pick = first_pick + picks.len().saturating_sub(1);
        self.queued = rows.end;
        if !picks.is_empty() {
            self.outbox.count_step();
        }
        let place = self.cache.place(rows, copies);
        Segment { tokens, picks, slots: Slots { tentative: part.guesses.len(), ..place.slots }, ..place }
    }

    /// Takes the results of a part's picks. If it then [needs a mask](Self::needs_mask), it must get one
    /// before it is offered.
    pub fn commit(
        &mut self,
        memory: &mut Allocators,
        part: &Part,
        results: &mut [Picked],
        at: Instant,
    ) -> Option<Ending> {
        let drafted = part.guesses.len();
        // By now the plan's drafter has answered.
        let own = self.own.as_ref().and_then(|own| own.guesses(&self.tokens));
        let guesses = own.as_ref().unwrap_or(&part.guesses).iter().take(drafted).map(known_id);
        let accepted = zip(guesses, &*results).take_while(|(id, pick)| pick.token == *id).count();
        // Rejected rows stay in their pages until they are overwritten; nothing reads past the end.
        let rejected = drafted - accepted;
        let (end, results) = (part.rows.end - rejected, &mut results[..part.picks - rejected]);
        if drafted > 0 {
            self.queued = end;
            self.outbox.send(Output::Verified { drafted, accepted });
        }
        self.cache.commit(memory, end, accepted);
        let report = self.reported.as_mut().filter(|(done, _)| (*done + 1..=self.prompt).contains(&end));
        if let Some((done, cached)) = report {
            *done = end;
            self.outbox.send(Output::Prompt { done: end, cached: *cached, at });
        }
        for (row, picked) in (end - results.len()..).zip(results) {
            let Some(id) = picked.token else { return Some(Err(EngineError::NoToken)) };
            let generated = row + 1 == self.tokens.len() && self.tokens.len() < self.end;
            if let Some(logits) = picked.logits.take() {
                self.outbox.send(Output::Logits(logits));
            }
            if generated && let Some(ending) = self.push(Sampled { id, logprobs: picked.logprobs.take(), at })
            {
                return Some(ending);
            }
        }
        (end == self.end).then_some(Ok(Finish::Length))
    }

    pub fn needs_mask(&self) -> bool {
        self.outdated
    }

    pub fn update_mask(&mut self) -> Result<(), EngineError> {
        let allowed = self.job.constraint.as_mut().map_or(Ok(None), |constraint| constraint.allowed());
        (self.allowed, self.outdated) = (allowed.map_err(EngineError::Constraint)?, false);
        Ok(())
    }

    fn push(&mut self, sampled: Sampled) -> Option<Ending> {
        let token = sampled.id;
        self.tokens.push(token);
        self.outbox.send(Output::Token(sampled));
        if self.job.end_tokens.contains(&token) {
            return Some(Ok(Finish::Stop));
        }
        if self.tokens.len() == self.end {
            return Some(Ok(Finish::Length));
        }
        count(&mut self.seen, token, &self.job.sampling);
        self.outdated = self.job.constraint.is_some();
        self.job.constraint.as_mut()?.advance(token).err().map(|cause| Err(EngineError::Constraint(cause)))
    }
}

fn known_id(token: &Token) -> Option<u32> {
    if let Token::Known(id) = token { Some(*id) } else { None }
}

/// Counts a generated token, if there are penalties.
fn count(seen: &mut Vec<Seen>, token: u32, sampling: &Sampling) {
    match seen.binary_search_by_key(&token, |seen| seen.token) {
        Ok(index) => seen[index].generated += 1,
        Err(_) if !sampling.has_penalties() => {}
        Err(index) => seen.insert(index, Seen { token, generated: 1 }),
    }
}
