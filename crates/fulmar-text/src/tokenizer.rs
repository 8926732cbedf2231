//! Text and chats to token ids, and back.

use std::sync::Arc;

use serde_json::{Map, Value};

use crate::chat::Shield;
use crate::reply::Dialect;
use crate::vocabulary::{Encoder, Kind, Piece, Splitter, Vocabulary};
use crate::{Chat, ChatTemplate, Decoder, TextError, TokenizerSource};

/// A model's tokenizer and chat template. Clones are cheap and share one vocabulary.
#[derive(Clone)]
pub struct Tokenizer(Arc<Parts>);

struct Parts {
    /// Token `i` is `bytes[ends[i - 1]..ends[i]]`.
    bytes: Vec<u8>,
    ends: Vec<usize>,
    kinds: Vec<Kind>,
    controls: Splitter,
    added: Splitter,
    encoder: Encoder,
    prefix: Vec<u32>,
    end_tokens: Vec<u32>,
    adds_space: bool,
    /// `bos_token` and the like, as templates read them.
    named: Map<String, Value>,
    /// A template that is missing or does not compile only matters once there is a chat to render.
    template: Result<ChatTemplate, TextError>,
    tool_template: Option<Result<ChatTemplate, TextError>>,
}

impl Tokenizer {
    pub fn new(source: &TokenizerSource) -> Result<Self, TextError> {
        Self::load(source, false)
    }

    /// The same tokenizer, ready sooner for a few short texts. More text builds the rest of its tables, and
    /// only then is damage to those reported.
    pub fn deferred(source: &TokenizerSource) -> Result<Self, TextError> {
        Self::load(source, true)
    }

    fn load(source: &TokenizerSource, defer: bool) -> Result<Self, TextError> {
        let vocabulary = Vocabulary::read(source)?;
        let mut bytes = Vec::new();
        let ends = (vocabulary.tokens.iter())
            .map(|token| {
                bytes.extend_from_slice(&token.bytes);
                bytes.len()
            })
            .collect();
        let compile = |source: &Option<String>| source.as_deref().map(ChatTemplate::new);
        Ok(Self(Arc::new(Parts {
            bytes,
            ends,
            kinds: vocabulary.tokens.iter().map(|token| token.kind).collect(),
            controls: Splitter::new(&vocabulary.tokens, Kind::Control)?,
            added: Splitter::new(&vocabulary.tokens, Kind::Added)?,
            end_tokens: vocabulary.end_tokens(),
            adds_space: vocabulary.adds_space,
            named: vocabulary.named_spellings(),
            template: compile(&vocabulary.template).unwrap_or(Err(TextError::NoTemplate)),
            tool_template: compile(&vocabulary.tool_template),
            prefix: vocabulary.prefix.clone(),
            encoder: Encoder::new(vocabulary, defer)?,
        })))
    }

    /// The tokenizer of [`TokenizerSource::Bytes`].
    pub fn bytes() -> Self {
        Self::new(&TokenizerSource::Bytes).expect("the built-in vocabulary is valid")
    }

    /// [`Self::bytes`] for a random model with `size` token ids. Each further id reads as its number, so
    /// that every token gives text, as a real model's do.
    pub fn numbered(size: usize) -> Self {
        let mut parts = Arc::into_inner(Self::bytes().0).expect("it has no clone yet");
        for id in parts.ends.len()..size {
            parts.bytes.extend(format!(" {id}").bytes());
            parts.ends.push(parts.bytes.len());
            parts.kinds.push(Kind::Normal);
        }
        Self(Arc::new(parts))
    }

    /// The number of token ids. A model may have more rows than this; those decode to nothing.
    #[expect(clippy::len_without_is_empty, reason = "an empty vocabulary does not load")]
    pub fn len(&self) -> usize {
        self.0.ends.len()
    }

    /// Plain text: nothing is added, and the spelling of a control token stays text.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, TextError> {
        let mut ids = Vec::new();
        self.encode_plain(text, true, &mut ids)?;
        Ok(ids)
    }

    /// A prompt written out by hand: control tokens are recognised, and it starts with exactly one BOS
    /// if the model expects one.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>, TextError> {
        let ids = self.encode_marked(text, None)?;
        Ok(if ids.starts_with(&self.0.prefix) { ids } else { [&self.0.prefix[..], &ids].concat() })
    }

    /// The prompt for the next reply in `chat`. Only the template can produce control tokens, and it
    /// alone decides whether there is a BOS.
    pub fn encode_chat(&self, chat: &Chat) -> Result<Vec<u32>, TextError> {
        let shield = Shield::new(&self.0.controls);
        let text = self.template(chat)?.render(&shield.protect(chat), &self.0.named)?;
        self.encode_marked(&text, Some(&shield))
    }

    /// The template that renders `chat`. Some models have a second one for chats with tools.
    fn template(&self, chat: &Chat) -> Result<&ChatTemplate, TextError> {
        let for_tools = self.0.tool_template.as_ref().filter(|_| !chat.tools.is_empty());
        for_tools.unwrap_or(&self.0.template).as_ref().map_err(Clone::clone)
    }

    /// Whether the chat template has a place for reasoning.
    pub fn has_reasoning(&self) -> bool {
        self.dialect().thinks
    }

    /// How replies are written. A template for tools says more about that than the default one.
    pub(crate) fn dialect(&self) -> Dialect {
        let template = self.0.tool_template.as_ref().unwrap_or(&self.0.template);
        template.as_ref().map_or_else(|_| Dialect::of(""), |template| template.dialect)
    }

    pub(crate) fn encode_marked(&self, text: &str, shield: Option<&Shield>) -> Result<Vec<u32>, TextError> {
        let mut ids = Vec::new();
        for piece in self.0.controls.split(text) {
            match (piece, shield) {
                (Piece::Token(id), _) => ids.push(id),
                (Piece::Text(text), None) => self.encode_plain(text, ids.is_empty(), &mut ids)?,
                (Piece::Text(text), Some(shield)) => {
                    self.encode_plain(&shield.restore(text), ids.is_empty(), &mut ids)?
                }
            }
        }
        Ok(ids)
    }

    fn encode_plain(&self, text: &str, mut opens: bool, ids: &mut Vec<u32>) -> Result<(), TextError> {
        for piece in self.0.added.split(text) {
            match piece {
                Piece::Token(id) => ids.push(id),
                Piece::Text(text) => self.0.encoder.encode(text, opens, ids)?,
            }
            opens = false;
        }
        Ok(())
    }

    /// The bytes that a token stands for, which need not be whole characters; for a control token, its
    /// spelling.
    pub fn token_bytes(&self, token: u32) -> &[u8] {
        let index = token as usize;
        let Some(&end) = self.0.ends.get(index) else { return &[] };
        &self.0.bytes[index.checked_sub(1).map_or(0, |before| self.0.ends[before])..end]
    }

    /// Whether `token` is structure, such as the end of a turn, rather than text.
    pub fn is_control(&self, token: u32) -> bool {
        self.0.kinds.get(token as usize) == Some(&Kind::Control)
    }

    /// The tokens that end a reply according to the tokenizer and its template.
    pub fn end_tokens(&self) -> &[u32] {
        &self.0.end_tokens
    }

    /// A decoder for the tokens that follow `prompt`.
    pub fn decoder(&self, prompt: &[u32]) -> Decoder {
        let opens = prompt.last().is_none_or(|&last| self.is_control(last));
        Decoder::new(self.clone(), opens && self.0.adds_space)
    }

    /// The text of `tokens`, without control tokens.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let mut decoder = self.decoder(&[]);
        let text: String = tokens.iter().map(|&token| decoder.push(token)).collect();
        text + &decoder.finish()
    }
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Tokenizer({} tokens)", self.len())
    }
}
