//! A test double for code above the engine: a model that says what a script tells it to.

use crate::{Engine, Settings};
use fulmar_core::{
    Capacity, DeviceError, Executor, PAGE, Phase, Picked, Pool, Segment, Step, Token, sampling::choose,
};
use std::collections::{HashMap, VecDeque};

/// Given a sequence's prompt and its reply so far, the tokens that the model would like next, best
/// first. An error fails the step.
pub trait Script: FnMut(&[u32], &[u32]) -> Result<Vec<u32>, DeviceError> + Send + 'static {}

impl<F: FnMut(&[u32], &[u32]) -> Result<Vec<u32>, DeviceError> + Send + 'static> Script for F {}

/// An engine over [`Scripted`], with cache for a few full contexts.
pub fn scripted(vocabulary: usize, context: usize, script: impl Script) -> Engine {
    let executor = Scripted::new(vocabulary, 4 * (context.div_ceil(PAGE) + 1), script);
    let settings = Settings {
        vocabulary,
        pools: vec![Pool { window: None }],
        recurrent: false,
        context,
        prefix_cache: context,
        cache_bytes: u64::MAX,
        draft: None,
        guesses: None,
    };
    Engine::new(Box::new(executor), settings).expect("the cache is sized for the context")
}

/// A script that gives every prompt the same reply, and then repeats its last token.
pub fn reply(tokens: Vec<u32>) -> impl Script {
    move |_: &[u32], reply: &[u32]| Ok(vec![tokens[reply.len().min(tokens.len() - 1)]])
}

/// An executor with one pool, whose pages hold the tokens themselves. Tokens are really sampled, so
/// masks and bias apply: the script's choices have logits 50, 40, 30 and so on, and all others 0.
pub struct Scripted<S> {
    pub capacity: Capacity,
    vocabulary: usize,
    script: S,
    /// By page and slot.
    cache: HashMap<(u32, usize), (u32, Phase)>,
    previous: Vec<u32>,
    queue: VecDeque<Result<Vec<Picked>, DeviceError>>,
}

impl<S: Script> Scripted<S> {
    pub fn new(vocabulary: usize, pages: usize, script: S) -> Self {
        let cache_bytes = pages as u64;
        let capacity = Capacity {
            prefill_rows: 256,
            decode_rows: 32,
            cache_bytes,
            page_bytes: vec![1],
            slot_bytes: 0,
            pages,
            queue: 2,
        };
        Self {
            capacity,
            vocabulary,
            script,
            cache: HashMap::new(),
            previous: Vec::new(),
            queue: VecDeque::new(),
        }
    }

    fn run(&mut self, segment: &Segment, phase: Phase) -> Result<Vec<Picked>, DeviceError> {
        let place = |position: usize| (segment.pages[0][position / PAGE], position % PAGE);
        for (position, &token) in (segment.start..).zip(&segment.tokens) {
            let id = match token {
                Token::Known(id) => id,
                Token::Picked(index) => self.previous.get(index).copied().unwrap_or(0),
            };
            self.cache.insert(place(position), (id, phase));
        }
        let mut results = Vec::new();
        for pick in &segment.picks {
            let rows = (0..=segment.start + pick.row).filter_map(|position| self.cache.get(&place(position)));
            let (tokens, phases): (Vec<u32>, Vec<Phase>) = rows.copied().unzip();
            let (prompt, reply) = tokens.split_at(phases.partition_point(|&phase| phase == Phase::Prefill));
            let mut logits = vec![0.0; self.vocabulary];
            for (rank, id) in (self.script)(prompt, reply)?.into_iter().enumerate().rev() {
                logits[id as usize] = (50.0 - 10.0 * rank as f32).max(1.0);
            }
            let own = tokens.last().copied().filter(|_| matches!(segment.tokens[pick.row], Token::Picked(_)));
            results.push(pick.answer(choose(&logits, pick, own), &logits));
        }
        Ok(results)
    }
}

impl<S: Script> Executor for Scripted<S> {
    fn capacity(&self) -> Capacity {
        self.capacity.clone()
    }

    fn submit(&mut self, step: &Step) -> Result<(), DeviceError> {
        for copy in &step.copies {
            for slot in 0..PAGE {
                self.cache.insert((copy.to, slot), self.cache[&(copy.from, slot)]);
            }
        }
        let results: Result<Vec<_>, _> =
            step.segments.iter().map(|segment| self.run(segment, step.phase)).collect();
        let results = results.map(|results| results.concat());
        self.previous = results.iter().flatten().map(|picked| picked.token.unwrap_or(0)).collect();
        self.queue.push_back(results);
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<Picked>, DeviceError> {
        self.queue.pop_front().expect("a step was submitted")
    }

    fn peak_memory(&self) -> u64 {
        0
    }
}
