//! How to load a model.

use crate::Error;
use fulmar_core::CacheFormat;
use fulmar_engine::draft::MOST_GUESSES;
use fulmar_models::Format;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    pub device: DeviceChoice,
    /// CPU threads; by default one per core.
    pub threads: Option<usize>,
    /// The most tokens of prompt and reply together. By default the model's own limit, or as much of it
    /// as memory holds. Cache memory is taken only as it is used.
    pub context: Option<usize>,
    /// Quantises the weights while they load.
    pub quantize: Option<Format>,
    pub kv_cache: CacheFormat,
    pub draft: Draft,
    /// Quantises a [`Draft::Model`] while it loads. By default only a DFlash drafter is: to Q4_K_M if its
    /// model is quantised, else to Q8_0.
    pub draft_quantize: Option<Format>,
    /// Guesses per step, from 1 to 15 and fewer than a DFlash drafter's block. By default as many as pay.
    pub draft_length: Option<usize>,
    /// The most tokens of earlier prompts to keep for reuse: by default as many as the context.
    /// 0 turns the prefix cache off.
    pub prefix_cache: Option<usize>,
    /// The most bytes of cache; by default what the device has free after the weights.
    pub cache_bytes: Option<u64>,
    /// Skips the model's tokenizer, for callers that deal only in token ids.
    pub tokens_only: bool,
    /// Gets the first token of one short prompt soonest, by leaving for later what only more work repays:
    /// the tokenizer's tables, and the CPU's repacking of weights. It changes no reply.
    pub defer: bool,
}

impl Options {
    /// The context that was asked for, unless it is longer than the model's.
    #[doc(hidden)]
    pub fn context_within(&self, files: &fulmar_models::Model) -> Result<Option<usize>, Error> {
        match (self.context, files.description.context) {
            (Some(context), longest) if context > longest => {
                Err(Error::ContextTooLong { model: files.name.clone(), context, longest })
            }
            (context, _) => Ok(context),
        }
    }

    /// Refuses what drafting would ignore.
    pub(crate) fn check_draft(&self) -> Result<(), Error> {
        match self.draft_length {
            Some(_) if self.draft == Draft::Off => Err(Error::NoDrafts),
            Some(length) if !(1..=MOST_GUESSES).contains(&length) => {
                Err(Error::DraftLength { length, most: MOST_GUESSES })
            }
            _ if self.draft_quantize.is_some() && !matches!(self.draft, Draft::Model(_)) => {
                Err(Error::NoDraftModel)
            }
            _ => Ok(()),
        }
    }
}

impl From<Draft> for Options {
    fn from(draft: Draft) -> Self {
        Self { draft, ..Self::default() }
    }
}

/// `Auto` is the fastest real device, never a software rasteriser.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum DeviceChoice {
    #[default]
    Auto,
    Cpu,
    Cuda,
    Vulkan,
    Metal,
}

/// The source of guesses for speculative decoding, which never changes a reply.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Draft {
    Off,
    /// What needs no download: the model's own multi-token head if it has one, and [`Draft::Ngram`].
    #[default]
    Auto,
    /// Looks the latest tokens up in the prompt and the reply so far.
    Ngram,
    /// A DFlash drafter that was trained for this model, or a smaller model with the same vocabulary.
    Model(String),
}
