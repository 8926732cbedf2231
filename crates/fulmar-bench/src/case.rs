//! Times one case through the real engine, with the engine's own clock.

use crate::{BenchError, Result, Timings, measure::WARM_UP_TOKENS, timings::rate};
use fulmar_core::{PAGE, Sampling, random::Random};
use fulmar_engine::{Job, Output};
use fulmar_runtime::Model;
use serde::Serialize;
use std::{
    iter::zip,
    time::{Duration, Instant},
};

/// Token counts are per stream.
#[derive(Clone, Copy, Serialize)]
pub struct Case {
    #[serde(skip)]
    pub prompt: usize,
    #[serde(skip)]
    pub generate: usize,
    pub depth: usize,
    pub batch: usize,
}

#[derive(Serialize)]
pub struct CaseResult {
    name: String,
    #[serde(flatten)]
    pub case: Case,
    #[serde(flatten)]
    pub timings: Timings,
    /// Weights and cache read while decoding.
    pub gb_per_sec: Option<f64>,
    pub bandwidth_share: Option<f64>,
    /// The timed runs' rates, in order.
    prefill_runs: Vec<f64>,
    decode_runs: Vec<f64>,
}

pub struct Timer<'a> {
    model: &'a Model,
    sampling: Sampling,
    bandwidth: f64,
    random: Random,
}

/// One timed run, over all its streams.
#[derive(Clone, Copy)]
struct Run {
    /// Tokens and time.
    prefill: (usize, Duration),
    decode: (usize, Duration),
    /// Rows that were not guesses: one per stream and step.
    anchors: usize,
}

/// A graphics driver lowers the clocks to a fifth while kernels compile, and takes this long to raise them again.
const WAKING: Duration = Duration::from_millis(500);

impl Case {
    /// The context that it needs. Every stream reads at least one token and generates at least one.
    pub fn length(&self) -> usize {
        self.depth + self.prompt.max(1) + self.generate.max(1)
    }
}

impl<'a> Timer<'a> {
    pub fn new(model: &'a Model, sampling: Sampling, bandwidth: f64) -> Self {
        Self { model, sampling, bandwidth, random: Random::new(u64::MAX) }
    }

    /// Refuses a batch that would queue, and so be timed as a smaller one.
    pub fn check(&self, case: &Case) -> Result<()> {
        let capacity = self.model.engine.capacity();
        let stream_bytes = cache_bytes(self.model, (case.length() + PAGE).next_multiple_of(PAGE));
        let most = capacity.decode_rows.min((capacity.cache_bytes as f64 / stream_bytes) as usize).max(1);
        if case.batch > most {
            let (device, length) = (&self.model.device, case.length());
            return Err(BenchError::Failed(format!(
                "{device} decodes at most {most} streams of {length} tokens at once; lower `--batch`"
            )));
        }
        Ok(())
    }

    pub fn measure(&mut self, case: Case, repeats: usize) -> Result<CaseResult> {
        if case.depth > 0 {
            let fill = |stream| Job { max_tokens: 0, ..Job::new(self.depth_tokens(stream, case.depth)) };
            let streams = self.model.engine.submit_all((0..case.batch).map(fill))?;
            streams.into_iter().flatten().try_for_each(|output| output.map(drop))?;
        }
        self.run(Case { generate: case.generate.min(WARM_UP_TOKENS), ..case })?;
        let (warm, mut runs) = (Instant::now(), Vec::new());
        let wakes = matches!(self.model.device.backend, "vulkan" | "metal");
        while runs.len() < repeats {
            let counts = !wakes || warm.elapsed() > WAKING;
            runs.extend(Some(self.run(case)?).filter(|_| counts));
        }

        let median = |time: fn(&Run) -> Duration| {
            let mut runs = runs.clone();
            runs.sort_by_key(time);
            runs[runs.len() / 2]
        };
        let (reading, decoding) = (median(|run| run.prefill.1), median(|run| run.decode.1));
        let mut timings =
            Timings::new(reading.prefill, decoding.decode, case.generate * case.batch).on(self.model);
        timings.prompt_tokens = case.prompt * case.batch;
        timings.prefill_tokens_per_sec.take_if(|_| case.prompt == 0);

        let mean_length = case.depth + case.prompt + case.generate / 2;
        let per_anchor = step_bytes(self.model, case.batch, mean_length);
        let bytes_per_sec = rate(decoding.anchors, decoding.decode.1).map(|rate| rate * per_anchor);
        let rates = |phase: fn(&Run) -> (usize, Duration)| {
            runs.iter().map(phase).filter_map(|(tokens, time)| rate(tokens, time)).collect()
        };
        let Case { prompt, generate, depth, batch } = case;
        Ok(CaseResult {
            name: format!("prompt {prompt}, generate {generate}, depth {depth}, batch {batch}"),
            case,
            timings,
            gb_per_sec: bytes_per_sec.map(|bytes| bytes / 1e9),
            bandwidth_share: bytes_per_sec.map(|bytes| bytes / self.bandwidth),
            prefill_runs: if prompt == 0 { Vec::new() } else { rates(|run| run.prefill) },
            decode_runs: rates(|run| run.decode),
        })
    }

    /// Only the depth comes from the prefix cache: prompts are new each time, and are not remembered.
    fn run(&mut self, case: Case) -> Result<Run> {
        let mut jobs = Vec::new();
        for stream in 0..case.batch {
            let fresh = tokens(self.model, &mut self.random, case.prompt.max(1));
            let prompt = [self.depth_tokens(stream, case.depth), fresh].concat();
            let sampling = Sampling { seed: self.sampling.seed.wrapping_add(stream as u64), ..self.sampling };
            let mut job =
                Job { max_tokens: case.generate.max(1), sampling, remember: false, ..Job::new(prompt) };
            job.drafter = self.model.drafter(&job);
            jobs.push(job);
        }
        let started = Instant::now();
        let (mut read_at, mut ended_at) = (started, started);
        let (mut read, mut accepted_guesses) = (0, 0);
        for output in self.model.engine.submit_all(jobs)?.into_iter().flatten() {
            match output? {
                Output::Prompt { done, cached, at } if done == case.depth + case.prompt.max(1) => {
                    read += done - cached;
                    read_at = read_at.max(at);
                }
                Output::Token(token) => ended_at = ended_at.max(token.at),
                Output::Verified { accepted, .. } => accepted_guesses += accepted,
                _ => {}
            }
        }
        // Jobs sent together decode only once all their prompts are read, which gives each a token.
        let decoded = case.generate.saturating_sub(1) * case.batch;
        Ok(Run {
            prefill: (read, read_at - started),
            decode: (decoded, ended_at - read_at),
            anchors: decoded - accepted_guesses,
        })
    }

    /// The same for a stream in every case, and different between streams so that they share no pages.
    fn depth_tokens(&self, stream: usize, depth: usize) -> Vec<u32> {
        tokens(self.model, &mut Random::new(stream as u64), depth)
    }
}

/// The bytes that one of `batch` rows of this length accounts for in a decoding step.
pub(crate) fn step_bytes(model: &Model, batch: usize, length: usize) -> f64 {
    model.bytes_per_step as f64 / batch as f64 + cache_bytes(model, length)
}

/// The cache and recurrent state that a row reads at this length.
fn cache_bytes(model: &Model, length: usize) -> f64 {
    let pools = zip(&model.engine.settings().pools, &model.engine.capacity().page_bytes);
    let visible = |window: Option<usize>| window.unwrap_or(length).min(length) as f64;
    let pages: f64 = pools.map(|(pool, &bytes)| visible(pool.window) * bytes as f64 / PAGE as f64).sum();
    pages + model.engine.capacity().slot_bytes as f64
}

fn tokens(model: &Model, random: &mut Random, count: usize) -> Vec<u32> {
    (0..count).map(|_| random.below(model.engine.settings().vocabulary) as u32).collect()
}
