//! A model in which every logit is a hash of all that its row sees: tokens, distances and phases.
//! Any wrong page, slot, position or phase changes the reply. [`Chaos::expected`] computes replies from
//! the definition, with no pages and no steps.

use fulmar_core::{
    Capacity, DeviceError, Draft, Executor, Guessing, Norm, PAGE, Phase, Pick, Picked, Pool, Seen, Segment,
    Slots, Step, TENTATIVE, Token,
    random::{Random, mix},
    sampling::choose,
};
use fulmar_engine::{Engine, Finish, Job, Output, Settings, Stats, Stream};
use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex},
    time::Duration,
};

pub const VOCABULARY: usize = 12;
pub const SLOT_BYTES: u64 = 1 << 20;
const MASK: u32 = VOCABULARY as u32;

/// The kinds of drafter that a plan may have. Here each is the model without its recurrent state, and
/// wrong at every fifth position.
pub const GUESSING: [Guessing; 2] =
    [Guessing::Block { rows: 8, mask: MASK, selector: None }, Guessing::Chain { pool: 0 }];

#[derive(Clone, Debug)]
pub struct Chaos {
    pub windows: Vec<Option<usize>>,
    pub context: usize,
    /// Pages per pool.
    pub pages: usize,
    /// The slots that memory leaves room for; 0 makes a model without recurrent state.
    pub slots: usize,
    pub queue: usize,
    pub guessing: Option<Guessing>,
    pub steps: Arc<Mutex<Vec<Step>>>,
}

/// What a row leaves in a pool: a hash, and the position that it is turned to.
type Entry = (u64, usize);

fn embed(token: u32, phase: Phase) -> u64 {
    mix(u64::from(token) << 1 | u64::from(phase == Phase::Decode))
}

fn attend(own: u64, position: usize, visible: impl Iterator<Item = Entry>) -> u64 {
    visible.fold(own, |hash, (key, at)| mix(hash ^ key ^ position.wrapping_sub(at) as u64))
}

fn logits(hash: u64) -> Vec<f32> {
    Random::new(hash).vector(VOCABULARY, -2.0, 2.0).to_vec()
}

pub fn prompt(seed: u64, length: usize) -> Vec<u32> {
    let mut random = Random::new(seed);
    (0..length).map(|_| random.below(VOCABULARY) as u32).collect()
}

pub fn job(prompt: Vec<u32>, max_tokens: usize) -> Job {
    Job { max_tokens, ..Job::new(prompt) }
}

impl Chaos {
    pub fn new(windows: &[Option<usize>], context: usize) -> Self {
        let (windows, steps) = (windows.to_vec(), Arc::default());
        Self { windows, context, pages: 1000, slots: 0, queue: 2, guessing: None, steps }
    }

    pub fn settings(&self) -> Settings {
        let pools = self.windows.iter().map(|&window| Pool { window }).collect();
        let norm = Norm { weight: [].into(), epsilon: 0.0, centred: false };
        let draft = |guessing| Draft { ops: 0..0, embedding_scale: 1.0, norm, logit_cap: None, guessing };
        Settings {
            vocabulary: VOCABULARY,
            pools,
            recurrent: self.slots > 0,
            context: self.context,
            prefix_cache: 65_536,
            cache_bytes: u64::MAX,
            draft: self.guessing.clone().map(draft),
            guesses: None,
        }
    }

    pub fn executor(&self) -> Box<dyn Executor> {
        Box::new(Run {
            model: self.clone(),
            cache: HashMap::new(),
            slots: HashMap::new(),
            previous: Vec::new(),
            queue: VecDeque::new(),
        })
    }

    pub fn engine(&self) -> Engine {
        Engine::new(self.executor(), self.settings()).unwrap()
    }

    pub fn steps(&self) -> Vec<Step> {
        self.steps.lock().unwrap().clone()
    }

    fn recur(&self, state: &mut u64, hash: u64) -> u64 {
        *state = mix(*state ^ hash);
        if self.slots > 0 { *state } else { hash }
    }

    /// The job's reply, and the logits after every token but the last.
    pub fn expected(&self, job: &Job) -> (Vec<u32>, Vec<Vec<f32>>) {
        let (mut tokens, prompt) = (job.prompt.clone(), job.prompt.len());
        let end =
            prompt.saturating_add(job.max_tokens).min(if job.rolling { usize::MAX } else { self.context });
        let (mut caches, mut all_logits) = (vec![Vec::new(); self.windows.len()], Vec::new());
        let mut state = 0;
        for row in 0..prompt.max(end - 1) {
            let held = if job.rolling { self.context / PAGE * PAGE } else { usize::MAX };
            let dropped = ((row / PAGE + 1) * PAGE).saturating_sub(held);
            let mut hash = embed(tokens[row], if row < prompt { Phase::Prefill } else { Phase::Decode });
            hash = self.recur(&mut state, hash);
            for (cache, window) in caches.iter_mut().zip(&self.windows) {
                cache.push((hash, row));
                let sinks = cache.iter().take(PAGE).map(|&(key, at)| (key, at + dropped));
                let held: Vec<Entry> = sinks.chain(cache.iter().skip(PAGE + dropped).copied()).collect();
                let first = held.len().saturating_sub(window.unwrap_or(usize::MAX));
                hash = attend(hash, row, held[first..].iter().copied());
            }
            all_logits.push(logits(hash));
            if row + 1 == tokens.len() && tokens.len() < end {
                let count = |token| tokens[prompt..].iter().filter(|&&id| id == token).count() as u32;
                let seen = (0..VOCABULARY as u32).filter(|token| tokens.contains(token));
                let seen = seen.map(|token| Seen { token, generated: count(token) }).collect();
                let (sampling, bias) = (job.sampling, job.bias.clone());
                let pick = Pick { sampling, counter: tokens.len() as u64, seen, bias, ..Pick::default() };
                tokens.push(choose(&logits(hash), &pick, None).unwrap());
                if job.end_tokens.contains(&tokens[row + 1]) {
                    break;
                }
            }
        }
        (tokens.split_off(prompt), all_logits)
    }
}

struct Run {
    model: Chaos,
    /// By pool, page and slot.
    cache: HashMap<(usize, u32, usize), Entry>,
    /// The state after the last settled row, then after each tentative one.
    slots: HashMap<u32, Vec<u64>>,
    previous: Vec<u32>,
    queue: VecDeque<Vec<Picked>>,
}

impl Run {
    /// The state that a segment starts from, once it is known to keep the contract.
    fn resume(&self, step: &Step, segment: &Segment) -> u64 {
        let Slots { from, accepted, to, tentative } = segment.slots;
        let mut others = step.segments.iter().filter(|other| !std::ptr::eq(*other, segment));
        assert!(others.all(|other| other.slots.to != to && other.slots.to != from));
        assert!((to as usize) < self.model.slots && tentative < segment.tokens.len().min(TENTATIVE + 1));
        assert!(
            step.phase == Phase::Decode || segment.start.is_multiple_of(PAGE) && accepted + tentative == 0
        );
        if segment.start == 0 { 0 } else { self.slots[&from][accepted] }
    }
}

impl Executor for Run {
    fn capacity(&self) -> Capacity {
        let Chaos { pages, slots, queue, ref windows, .. } = self.model;
        // Slots get two, and half of the memory beyond the least, so here they dwarf the pages.
        let slot_bytes = if slots > 0 { SLOT_BYTES } else { 0 };
        let cache_bytes = (pages * windows.len()) as u64 + 2 * slots.saturating_sub(1) as u64 * slot_bytes;
        let (page_bytes, decode_rows) = (vec![1; windows.len()], if slots > 0 { PAGE } else { 16 });
        Capacity { prefill_rows: 256, decode_rows, cache_bytes, page_bytes, slot_bytes, pages, queue }
    }

    fn submit(&mut self, step: &Step) -> Result<(), DeviceError> {
        let capacity = self.capacity();
        let rows = if step.phase == Phase::Prefill { capacity.prefill_rows } else { capacity.decode_rows };
        assert!(step.rows() <= rows && self.queue.len() < capacity.queue);
        assert!(step.picks().count().max(step.segments.len()) <= capacity.decode_rows);
        for copy in &step.copies {
            for slot in 0..PAGE {
                let (key, at) = self.cache[&(copy.pool, copy.from, slot)];
                self.cache.insert((copy.pool, copy.to, slot), (key, at + copy.turn));
            }
        }
        let mut results = Vec::new();
        for segment in &step.segments {
            assert!(!segment.tokens.is_empty() && segment.end() <= self.model.context);
            assert!(segment.pages.iter().flatten().all(|&page| (page as usize) < capacity.pages));
            let mut state = if self.model.slots > 0 && !step.drafts { self.resume(step, segment) } else { 0 };
            let (mut states, mut guess) = (Vec::new(), 0);
            for (row, &token) in segment.tokens.iter().enumerate() {
                let (id, own) = match token {
                    Token::Known(MASK) if step.drafts => (guess, None),
                    Token::Known(id) => (id, None),
                    Token::Picked(index) => (self.previous[index], Some(self.previous[index])),
                };
                let (mut hash, position) = (embed(id, step.phase), segment.start + row);
                hash = self.model.recur(&mut state, hash);
                states.push(state);
                for (pool, window) in self.model.windows.iter().enumerate() {
                    let place =
                        |position: usize| (pool, segment.pages[pool][position / PAGE], position % PAGE);
                    self.cache.insert(place(position), (hash, position + segment.dropped));
                    let first = (position + 1).saturating_sub(window.unwrap_or(usize::MAX));
                    let visible = (first..=position).map(|key| self.cache[&place(key)]);
                    hash = attend(hash, position + segment.dropped, visible);
                }
                if step.drafts {
                    let next = position + segment.dropped + 1;
                    if let Some(pick) = segment.picks.iter().find(|pick| pick.counter == next as u64) {
                        guess =
                            (choose(&logits(hash), pick, None).unwrap() + u32::from(next % 5 == 0)) % MASK;
                        results.push(pick.answer(Some(guess), &[]));
                    }
                } else if let Some(pick) = segment.picks.iter().find(|pick| pick.row == row) {
                    let logits = logits(hash);
                    results.push(pick.answer(choose(&logits, pick, own), &logits));
                }
            }
            if !step.drafts {
                let kept = states.split_off(states.len() - 1 - segment.slots.tentative);
                self.slots.insert(segment.slots.to, kept);
            }
        }
        self.previous = results.iter().map(|picked| picked.token.unwrap_or(0)).collect();
        self.queue.push_back(results);
        self.model.steps.lock().unwrap().push(step.clone());
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<Picked>, DeviceError> {
        Ok(self.queue.pop_front().unwrap())
    }

    fn peak_memory(&self) -> u64 {
        0
    }
}

/// All of a stream's outputs.
#[derive(Debug, Default)]
pub struct Read {
    pub tokens: Vec<u32>,
    pub logits: Vec<Vec<f32>>,
    pub cached: usize,
    pub drafted: usize,
    pub accepted: usize,
    pub finish: Option<Finish>,
}

pub fn read(stream: Stream) -> Read {
    let mut read = Read::default();
    for output in stream {
        match output.unwrap() {
            Output::Prompt { cached, .. } => read.cached = cached,
            Output::Logits(logits) => read.logits.push(logits),
            Output::Verified { drafted, accepted } => {
                read.drafted += drafted;
                read.accepted += accepted;
            }
            Output::Token(token) => read.tokens.push(token.id),
            Output::Finished(finish) => read.finish = Some(finish),
        }
    }
    read
}

/// Runs a job, checks its reply against the definition, and returns its outputs.
pub fn checked(model: &Chaos, engine: &Engine, job: Job) -> Read {
    let expected = model.expected(&job).0;
    let read = read(engine.submit(job).unwrap());
    assert_eq!(read.tokens, expected);
    read
}

/// Waits until no job is left, and checks that no page is either.
pub fn settled(engine: &Engine) -> Stats {
    for _ in 0..60_000 {
        let stats = engine.stats();
        if stats.running + stats.waiting == 0 {
            assert_eq!(stats.used_pages, 0);
            return stats;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    panic!("jobs are still running: {:?}", engine.stats());
}
