//! Serves a device whose steps take no time, so that `scripts/check_load.py features` times the host's work
//! alone. Its argument is the size of the vocabulary.

use std::collections::VecDeque;
use std::error::Error;

use fulmar_core::random::Random;
use fulmar_core::{Capacity, DeviceError, Executor, Pick, Picked, Pool, Step, Vector};
use fulmar_engine::{Engine, Settings};
use fulmar_runtime::Model;
use fulmar_server::{Config, Server};
use fulmar_text::Tokenizer;

const CONTEXT: usize = 4096;
const PAGES: usize = 1 << 16;

struct Instant {
    random: Random,
    logits: Vector,
    queue: VecDeque<Vec<Pick>>,
}

impl Instant {
    /// The first allowed token from a random place on.
    fn choose(&mut self, pick: &Pick) -> Option<u32> {
        let start = self.random.below(self.logits.len());
        let Some(mask) = &pick.allowed else { return Some(start as u32) };
        let word = (start / 32..mask.len()).chain(0..start / 32).find(|&word| mask[word] != 0)?;
        let turn = start as u32 % 32;
        Some(32 * word as u32 + (mask[word].rotate_right(turn).trailing_zeros() + turn) % 32)
    }
}

impl Executor for Instant {
    fn capacity(&self) -> Capacity {
        Capacity {
            prefill_rows: CONTEXT,
            decode_rows: 64,
            cache_bytes: PAGES as u64,
            page_bytes: vec![1],
            slot_bytes: 0,
            pages: PAGES,
            queue: 2,
        }
    }

    fn submit(&mut self, step: &Step) -> Result<(), DeviceError> {
        self.queue.push_back(step.picks().cloned().collect());
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<Picked>, DeviceError> {
        let picks = self.queue.pop_front().expect("a step was submitted");
        let tokens: Vec<_> = picks.iter().map(|pick| self.choose(pick)).collect();
        Ok(Pick::answer_all(&picks, |index| tokens[index], |_| &self.logits))
    }

    fn peak_memory(&self) -> u64 {
        0
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let size = std::env::args().nth(1).ok_or("give the size of the vocabulary")?.parse()?;
    let (tokenizer, mut random) = (Tokenizer::numbered(size), Random::new(1));
    let logits = random.vector(tokenizer.len(), -10.0, 10.0);
    let settings = Settings {
        vocabulary: tokenizer.len(),
        pools: vec![Pool { window: None }],
        recurrent: false,
        context: CONTEXT,
        prefix_cache: CONTEXT,
        cache_bytes: u64::MAX,
        draft: None,
        guesses: None,
    };
    let engine = Engine::new(Box::new(Instant { random, logits, queue: VecDeque::new() }), settings)?;
    let config = Config { port: 0, api_key: std::env::var("FULMAR_API_KEY").ok(), ..Config::default() };
    Ok(Server::bind(config)?.run(Model::new("instant", engine, tokenizer))?)
}
