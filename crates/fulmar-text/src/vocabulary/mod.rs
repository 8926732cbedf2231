//! One form for the vocabularies of every file format, and the encoders built from it.

mod alphabet;
mod calm;
mod encoder;
mod export;
mod gguf;
mod hub;
mod pre;
mod ranked;
mod scored;
mod sentencepiece;
mod splitter;

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::{TextError, TokenizerSource};
pub(crate) use encoder::Encoder;
pub(crate) use splitter::{Piece, Splitter};

/// Eight times the largest published vocabulary.
const MAX_TOKENS: usize = 1 << 21;

/// Tokens that close a turn in some family. They end a reply when the model's template writes them.
const TURN_ENDS: [&str; 11] = [
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|END_OF_TURN_TOKEN|>",
];

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Reached by merging.
    Normal,
    /// One byte of a character that the vocabulary lacks, spelled `<0x0A>`.
    Byte,
    /// Text that is matched whole before merging, such as `<think>`.
    Added,
    /// Structure. Only a template or a raw prompt can produce it.
    Control,
    #[default]
    Unused,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Token {
    /// As the file writes it, in the alphabet of the merges.
    pub spelling: String,
    pub bytes: Vec<u8>,
    pub kind: Kind,
    pub edges: Edges,
}

/// How an added or control token treats its neighbours, under the names of `tokenizer.json`.
#[derive(Debug, Clone, Copy, Default, serde::Deserialize)]
#[serde(default)]
pub(crate) struct Edges {
    pub lstrip: bool,
    pub rstrip: bool,
    pub single_word: bool,
}

/// How ordinary text becomes tokens.
pub(crate) enum Rules {
    /// Byte-pair merges in rank order. `pipeline` is a `tokenizer.json` without vocabulary and merges.
    Ranked { pipeline: Value, merges: Vec<(String, String)> },
    /// The neighbours whose concatenation has the highest score merge first.
    Scored(Vec<f32>),
}

pub(crate) struct Vocabulary {
    /// Names the source in errors.
    pub file: &'static str,
    pub tokens: Vec<Token>,
    pub rules: Rules,
    /// Whether spellings use GPT-2's printable alphabet, rather than SentencePiece's `▁`.
    pub byte_level: bool,
    /// Whether a text gets a leading space before it is encoded.
    pub adds_space: bool,
    /// What a raw prompt starts with.
    pub prefix: Vec<u32>,
    /// `bos_token`, `eos_token` and the like.
    pub named: BTreeMap<String, u32>,
    /// Tokens declared to end a reply, besides `eos_token`.
    pub ends: Vec<u32>,
    pub template: Option<String>,
    pub tool_template: Option<String>,
}

impl Token {
    /// A token of a merging vocabulary.
    fn spelled(spelling: String, byte_level: bool) -> Self {
        let (kind, bytes) = match alphabet::fallback_byte(spelling.as_bytes()) {
            _ if byte_level => (Kind::Normal, alphabet::to_bytes(&spelling)),
            Some(byte) => (Kind::Byte, vec![byte]),
            None => (Kind::Normal, spelling.replace('▁', " ").into_bytes()),
        };
        Self { spelling, bytes, kind, edges: Edges::default() }
    }

    /// A token that is matched whole. Some models leave `<|…|>` markers unflagged, but they are
    /// structure all the same.
    fn whole(spelling: String, control: bool) -> Self {
        let kind = if control || looks_like_marker(&spelling) { Kind::Control } else { Kind::Added };
        Self { bytes: spelling.clone().into_bytes(), spelling, kind, edges: Edges::default() }
    }
}

fn looks_like_marker(spelling: &str) -> bool {
    [("<|", "|>"), ("<｜", "｜>")]
        .iter()
        .any(|(open, close)| spelling.strip_prefix(open).is_some_and(|rest| rest.ends_with(close)))
}

impl Vocabulary {
    pub fn read(source: &TokenizerSource) -> Result<Self, TextError> {
        let vocabulary = match source {
            TokenizerSource::Hub(files) => hub::read(files),
            TokenizerSource::Gguf(metadata) => gguf::read(metadata),
            TokenizerSource::Calm(tensors) => calm::read(tensors),
            TokenizerSource::Bytes => gguf::read(&gguf::bytes()),
        }?;
        let count = vocabulary.tokens.len();
        let damaged = |cause: String| Err(TextError::damaged(vocabulary.file, cause));
        if !(1..=MAX_TOKENS).contains(&count) {
            return damaged(format!("it has {count} tokens; the limit is {MAX_TOKENS}"));
        }
        if let Rules::Scored(scores) = &vocabulary.rules
            && scores.len() != count
        {
            return damaged(format!("it has {count} tokens but {} scores", scores.len()));
        }
        let mut declared = vocabulary.named.values().chain(&vocabulary.prefix).chain(&vocabulary.ends);
        if let Some(id) = declared.find(|&&id| id as usize >= count) {
            return damaged(format!("it names token {id} but has only {count}"));
        }
        Ok(vocabulary)
    }

    /// The id of the added or control token with this spelling.
    fn find_whole(&self, spelling: &str) -> Option<u32> {
        let matches =
            |token: &Token| matches!(token.kind, Kind::Control | Kind::Added) && token.spelling == spelling;
        self.tokens.iter().position(matches).map(|id| id as u32)
    }

    pub fn end_tokens(&self) -> Vec<u32> {
        let template = self.template.as_deref().unwrap_or_default();
        // In gpt-oss `<|end|>` closes one channel of a reply that goes on.
        let has_channels = template.contains("<|channel|>");
        let written = |end: &&str| template.contains(end) && !(has_channels && *end == "<|end|>");
        let mut ends: Vec<u32> = (TURN_ENDS.into_iter().filter(written))
            .filter_map(|end| self.find_whole(end))
            .chain(self.named.get("eos_token").copied())
            .chain(self.ends.iter().copied())
            .collect();
        ends.sort_unstable();
        ends.dedup();
        ends
    }

    pub fn named_spellings(&self) -> Map<String, Value> {
        let spell = |id: u32| String::from_utf8_lossy(&self.tokens[id as usize].bytes).into();
        self.named.iter().map(|(name, &id)| (name.clone(), spell(id))).collect()
    }
}

/// The named tokens that a file declares.
fn named<const N: usize>(ids: [(&str, Option<u32>); N]) -> BTreeMap<String, u32> {
    ids.into_iter().filter_map(|(name, id)| Some((name.to_owned(), id?))).collect()
}
