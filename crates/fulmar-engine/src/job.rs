//! What goes into the engine and what comes out, in token ids.

use crate::{EngineError, Logprobs, Settings, draft::Drafter};
use fulmar_core::{PAGE, Sampling};
use std::{sync::Arc, time::Instant};

/// One sequence to continue. Start from [`Job::new`].
pub struct Job {
    pub prompt: Vec<u32>,
    /// The most tokens to generate; 0 only reads the prompt.
    pub max_tokens: usize,
    pub sampling: Sampling,
    /// Tokens that end the reply. The one that does is still reported.
    pub end_tokens: Vec<u32>,
    /// Added to logits. Negative infinity bans a token.
    pub bias: Vec<(u32, f32)>,
    /// Reports each token's log-probability, with this many of the likeliest tokens.
    pub logprobs: Option<usize>,
    pub constraint: Option<Box<dyn Constraint>>,
    /// Speeds decoding up without changing the reply.
    pub drafter: Option<Box<dyn Drafter>>,
    /// When the context is full, keeps its first page as attention sinks and forgets the oldest other
    /// page. The prompt and the reply may then be of any length.
    pub rolling: bool,
    /// Whether the prompt's pages stay in the prefix cache for later jobs.
    pub remember: bool,
    /// Reports [`Output::Logits`] for every token of the prompt.
    pub prompt_logits: bool,
}

/// Restricts each next token, as a grammar does. The engine waits for it, on one of its own threads.
pub trait Constraint: Send {
    /// The tokens that may come next, or `None` for all: bit `id % 32` of word `id / 32` allows one.
    fn allowed(&mut self) -> Result<Option<Arc<[u32]>>, String>;

    /// Told each generated token but the last.
    fn advance(&mut self, token: u32) -> Result<(), String>;

    /// A copy to try guesses on. Without one, a job decodes one token at a time.
    fn fork(&self) -> Option<Box<dyn Constraint>> {
        None
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Output {
    /// `done` tokens of the prompt are now read, `cached` of them by an earlier job. The first of
    /// these comes when the job leaves the queue, with `done == cached`.
    Prompt {
        done: usize,
        cached: usize,
        at: Instant,
    },
    /// The logits that follow the next token of the prompt.
    Logits(Vec<f32>),
    /// One step verified a draft. Its tokens follow: those accepted, and one more.
    Verified {
        drafted: usize,
        accepted: usize,
    },
    Token(Sampled),
    /// Always last, unless the job fails.
    Finished(Finish),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sampled {
    pub id: u32,
    pub logprobs: Option<Logprobs>,
    /// When the engine had it, however late it is read.
    pub at: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// An end token was generated.
    Stop,
    /// The token limit was reached, or the context is full.
    Length,
    Cancelled,
}

impl Job {
    /// Continues `prompt` greedily until the context is full.
    pub fn new(prompt: Vec<u32>) -> Self {
        Self {
            prompt,
            max_tokens: usize::MAX,
            sampling: Sampling::default(),
            end_tokens: Vec::new(),
            bias: Vec::new(),
            logprobs: None,
            constraint: None,
            drafter: None,
            rolling: false,
            remember: true,
            prompt_logits: false,
        }
    }

    /// Sorts the bias, and refuses whatever a device could not run.
    pub(crate) fn prepare(&mut self, settings: &Settings) -> Result<(), EngineError> {
        let invalid = |message: String| Err(EngineError::Invalid(message));
        let (prompt, context) = (self.prompt.len(), settings.context);
        if prompt == 0 {
            return invalid("the prompt is empty; give some text to continue".into());
        }
        if self.rolling && context < 2 * PAGE {
            return invalid(format!(
                "a rolling context cannot be {context} tokens; pass `--context 128` or more"
            ));
        }
        if !self.rolling && prompt + self.max_tokens.min(1) > context {
            return Err(EngineError::PromptTooLong { prompt, context });
        }
        let mut ids = self.prompt.iter().chain(self.bias.iter().map(|(id, _)| id));
        if let Some(id) = ids.find(|&&id| id as usize >= settings.vocabulary) {
            return invalid(format!(
                "there is no token {id}; this model's ids are below {}",
                settings.vocabulary
            ));
        }
        self.bias.sort_by_key(|&(id, _)| id);
        if let Some(pair) = self.bias.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            return invalid(format!("token {} has two logit biases; give it one", pair[0].0));
        }
        if let Some((id, bias)) = self.bias.iter().find(|(_, bias)| bias.is_nan() || *bias > 1e6) {
            return invalid(format!("the logit bias of token {id} is {bias}; it must be at most 1e6"));
        }
        check_sampling(&self.sampling)
    }
}

/// Refuses values outside their ranges, as submitting a job does.
pub fn check_sampling(sampling: &Sampling) -> Result<(), EngineError> {
    let ranges = [
        ("temperature", sampling.temperature, 0.0..=1000.0),
        ("top-p", sampling.top_p, 0.0..=1.0),
        ("min-p", sampling.min_p, 0.0..=1.0),
        ("the repetition penalty", sampling.repetition_penalty, 0.001..=1000.0),
        ("the presence penalty", sampling.presence_penalty, -1000.0..=1000.0),
        ("the frequency penalty", sampling.frequency_penalty, -1000.0..=1000.0),
    ];
    match ranges.into_iter().find(|(_, value, range)| !range.contains(value)) {
        Some((name, value, range)) => Err(EngineError::Invalid(format!(
            "{name} is {value}; it must be between {} and {}",
            range.start(),
            range.end()
        ))),
        None => Ok(()),
    }
}
