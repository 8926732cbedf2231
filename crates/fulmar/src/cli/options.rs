//! Options that several commands take.

use super::{Failure, Outcome, progress::Progress};
use clap::{Args, ValueEnum, builder::RangedU64ValueParser};
use fulmar::{
    CacheFormat, Chat, DeviceChoice, Draft, Format, Loader, Message, Model, Options, Prompt, Request,
    Sampling, SamplingOptions,
};
use fulmar_engine::draft::MOST_GUESSES;
use serde_json::Value;

pub const MODEL_HELP: &str = "A Hugging Face id (org/name, org/name:Q4_K_M, org/name@revision), a folder, \
                              a .gguf or .calm file, or synthetic:PRESET";
pub const QUANTIZE_HELP: &str = "Quantise the weights: q8_0, q4_0, q4_k_m, q6_k, fp8 or gf4";

/// Parses a count from `least` to `most`.
pub fn count(least: u64, most: u64) -> RangedU64ValueParser<usize> {
    (least..=most).into()
}

#[derive(Args)]
pub struct DeviceArgs {
    /// Where to run; auto takes the fastest real device
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    pub device: DeviceChoice,
    /// CPU threads [default: one per core]
    #[arg(long, value_name = "N", value_parser = count(1, 1024))]
    pub threads: Option<usize>,
}

#[derive(Args)]
pub struct ModelArgs {
    #[arg(help = MODEL_HELP)]
    pub model: String,
    #[command(flatten)]
    device: DeviceArgs,
    /// Tokens of prompt and reply together [default: the model's limit]
    #[arg(long, value_name = "TOKENS", value_parser = count(1, u32::MAX.into()))]
    context: Option<usize>,
    #[arg(long, value_name = "FORMAT", help = QUANTIZE_HELP)]
    quantize: Option<Format>,
    /// How attention's keys and values are stored; auto is f16 or bf16, as suits the device
    #[arg(long, value_name = "FORMAT", value_enum, ignore_case = true, default_value = "auto")]
    kv_cache: KvCache,
}

#[derive(Clone, Copy, ValueEnum)]
enum KvCache {
    Auto,
    Bf16,
    Q8,
    Fp8,
}

#[derive(Args)]
pub struct DraftArgs {
    /// Speculative decoding, which never changes the reply [default: auto; off in bench]
    #[arg(long, value_name = "auto|off|ngram|MODEL")]
    draft: Option<String>,
    /// Quantise the drafter named by --draft [default: for DFlash, q4_k_m beside a quantised model and else q8_0]
    #[arg(long, value_name = "FORMAT")]
    draft_quantize: Option<Format>,
    /// Make this many guesses whenever there are any, instead of as many as pay
    #[arg(long, value_name = "N", value_parser = count(1, MOST_GUESSES as u64))]
    draft_length: Option<usize>,
}

#[derive(Args)]
#[command(next_help_heading = "Sampling (defaults come from the model)")]
pub struct SamplingArgs {
    /// 0 always takes the likeliest token
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Keep the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,
    /// Keep the likeliest tokens that add up to this probability
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// Keep tokens at least this likely relative to the likeliest
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f32>,
    /// Above 1, discourages tokens that are in the prompt or the reply
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    repetition_penalty: Option<f32>,
    /// Subtracted from the logits of tokens that are in the reply
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Subtracted once for each time that a token is in the reply
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// Makes a sampled reply repeatable [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

/// What `run` and `chat` both take.
#[derive(Args)]
pub struct ReplyArgs {
    /// The system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// A variable for the chat template, such as enable_thinking=false; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = template_argument)]
    template_arg: Vec<(String, Value)>,
    /// The most tokens in a reply
    #[arg(long, value_name = "N", value_parser = count(0, u64::MAX))]
    max_tokens: Option<usize>,
    /// End the reply before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    /// Generate past the model's end tokens
    #[arg(long)]
    ignore_eos: bool,
    #[command(flatten)]
    pub draft: DraftArgs,
    #[command(flatten)]
    pub sampling: SamplingArgs,
}

/// The value is JSON, or else a string.
fn template_argument(text: &str) -> Result<(String, Value), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    let boolean = value.to_lowercase().parse().map(Value::Bool);
    Ok((name.into(), boolean.or_else(|_| serde_json::from_str(value)).unwrap_or_else(|_| value.into())))
}

impl ModelArgs {
    pub fn options(&self, drafting: impl Into<Options>) -> Options {
        let kv_cache = match self.kv_cache {
            KvCache::Auto => CacheFormat::Auto,
            KvCache::Bf16 => CacheFormat::Bf16,
            KvCache::Q8 => CacheFormat::Q8,
            KvCache::Fp8 => CacheFormat::Fp8,
        };
        let (DeviceArgs { device, threads }, Self { context, quantize, .. }) = (&self.device, self);
        Options {
            device: *device,
            threads: *threads,
            context: *context,
            quantize: *quantize,
            kv_cache,
            ..drafting.into()
        }
    }

    /// The options that shape the work, as they are typed.
    pub fn spelled(&self) -> String {
        let cache = self.kv_cache.to_possible_value().expect("every format has a name");
        let quantize = self.quantize.map(|format| format!("--quantize {format} "));
        let context = self.context.map(|context| format!("--context {context} "));
        format!(
            "{}{}--kv-cache {}",
            quantize.unwrap_or_default(),
            context.unwrap_or_default(),
            cache.get_name()
        )
    }

    /// Loads the model behind a progress bar.
    pub fn load(&self, options: &Options) -> Outcome<Model> {
        with_loader(|loader| Ok(loader.load(&self.model, options)?))
    }
}

/// Lends a loader that draws progress bars.
pub fn with_loader<T>(work: impl FnOnce(&mut Loader) -> Outcome<T>) -> Outcome<T> {
    let progress = Progress::default();
    work(&mut Loader::new(&|loading| progress.loading(loading)))
}

impl DraftArgs {
    /// As they are typed, for `bench`.
    pub fn spelled(&self) -> String {
        let quantize =
            self.draft_quantize.map(|format| format!(" --draft-quantize {format}")).unwrap_or_default();
        let length = self.draft_length.map(|length| format!(" --draft-length {length}")).unwrap_or_default();
        format!("--draft {}{quantize}{length}", self.draft.as_deref().unwrap_or("off"))
    }

    pub fn or(&self, default: Draft) -> Options {
        let draft = self.draft.as_ref().map_or(default, |text| match &*text.to_lowercase() {
            "auto" => Draft::Auto,
            "off" => Draft::Off,
            "ngram" => Draft::Ngram,
            _ => Draft::Model(text.clone()),
        });
        Options { draft_quantize: self.draft_quantize, draft_length: self.draft_length, ..draft.into() }
    }
}

impl SamplingArgs {
    /// Checked here, so that a mistake does not wait for a model to load.
    pub fn options(&self) -> Outcome<SamplingOptions> {
        let options = SamplingOptions {
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            repetition_penalty: self.repetition_penalty,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            seed: self.seed,
        };
        let checked = fulmar_engine::check_sampling(&options.or(&Sampling::default()));
        checked.map(|()| options).map_err(|error| Failure::Usage(error.to_string()))
    }
}

impl ReplyArgs {
    /// A chat with no messages but the system's.
    pub fn chat(&self) -> Chat {
        let messages = self.system.iter().map(Message::system).collect();
        Chat { arguments: self.template_arg.iter().cloned().collect(), ..Chat::new(messages) }
    }

    pub fn request(&self, prompt: Prompt) -> Outcome<Request> {
        let Self { max_tokens, ignore_eos, .. } = *self;
        let (sampling, stop) = (self.sampling.options()?, self.stop.clone());
        Ok(Request { sampling, max_tokens, stop, ignore_eos, ..Request::new(prompt) })
    }
}
