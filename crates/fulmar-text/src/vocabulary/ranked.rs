//! Byte-pair merges in rank order, by Hugging Face's library.
//!
//! Its tables take up to half a second to build. A short text can do with an *excerpt*: the tokens and
//! merges that are spelled somewhere in it, since no others can take part.

use std::collections::HashMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde::{Serialize, Serializer};
use serde_json::Value;
use tokenizers::{EncodeOptions, Tokenizer as Library};

use super::{Kind, Token};
use crate::TextError;
use crate::error::one_line;

/// The bytes that are encoded with excerpts before the whole tables are built, and the fewest that a text
/// counts for.
const EXCERPT_BYTES: usize = 4096;
const LEAST_BYTES: usize = 256;

pub(crate) struct Ranked {
    /// Only the text that opens a prompt gets a leading space. The library cannot tell which that is, as it
    /// sees one piece at a time.
    space_when_opening: bool,
    form: Form,
}

enum Form {
    Whole(Library),
    Deferred(Box<Deferred>),
}

struct Deferred {
    tables: Tables,
    /// Without merges. It shows how the normalisers leave a text, in the vocabulary's own spelling.
    alphabet: Library,
    spent: AtomicUsize,
    whole: OnceLock<Result<Library, TextError>>,
}

struct Tables {
    file: &'static str,
    stages: Value,
    options: Value,
    /// In the order of their ids.
    vocab: Vec<Entry>,
    merges: Vec<(String, String)>,
}

struct Entry {
    spelling: String,
    id: u32,
    /// Whether a text can be cut into it before any merge.
    atom: bool,
}

impl Ranked {
    pub fn new(
        file: &'static str,
        mut pipeline: Value,
        tokens: Vec<Token>,
        merges: Vec<(String, String)>,
        defer: bool,
    ) -> Result<Self, TextError> {
        let scheme = pipeline.pointer_mut("/piece_normalizer/prepend").filter(|scheme| **scheme == "first");
        let space_when_opening = scheme.map(|scheme| *scheme = "never".into()).is_some();
        let tables = Tables::new(file, pipeline, tokens, merges);
        let form = if defer && tables.has_excerpts() {
            let alphabet = tables.build(|entry| entry.atom, |_| false)?;
            Form::Deferred(Box::new(Deferred { tables, alphabet, spent: 0.into(), whole: OnceLock::new() }))
        } else {
            Form::Whole(tables.whole()?)
        };
        Ok(Self { space_when_opening, form })
    }

    /// `opens` says that nothing precedes `text`.
    pub fn encode(&self, text: &str, opens: bool, ids: &mut Vec<u32>) -> Result<(), TextError> {
        if self.space_when_opening && opens && !text.starts_with([' ', '▁']) {
            return self.encode(&format!(" {text}"), false, ids);
        }
        ids.extend(match &self.form {
            Form::Whole(library) => encode(library, text)?,
            Form::Deferred(deferred) => deferred.encode(text)?,
        });
        Ok(())
    }
}

fn encode(library: &Library, text: &str) -> Result<Vec<u32>, TextError> {
    let mut tokens = Vec::new();
    (library.encode_into(text, &EncodeOptions::no_specials(), &mut tokens))
        .map_err(|cause| TextError::Encode(one_line(cause)))?;
    Ok(tokens.into_iter().map(u32::from).collect())
}

impl Deferred {
    fn encode(&self, text: &str) -> Result<Vec<u32>, TextError> {
        let (tables, cost) = (&self.tables, text.len().max(LEAST_BYTES));
        if self.spent.fetch_add(cost, Relaxed) + cost > EXCERPT_BYTES {
            return encode(self.whole.get_or_init(|| tables.whole()).as_ref().map_err(Clone::clone)?, text);
        }
        let spelling = |id| &*tables.vocab[tables.vocab.partition_point(|entry| entry.id < id)].spelling;
        let spelled: String = encode(&self.alphabet, text)?.into_iter().map(spelling).collect();
        // Nearly every token has two neighbouring bytes that the text lacks.
        let mut pairs = vec![[false; 256]; 256];
        spelled.as_bytes().windows(2).for_each(|pair| pairs[pair[0] as usize][pair[1] as usize] = true);
        let may_occur =
            |part: &str| part.as_bytes().windows(2).all(|pair| pairs[pair[0] as usize][pair[1] as usize]);
        let token =
            |entry: &Entry| entry.atom || may_occur(&entry.spelling) && spelled.contains(&entry.spelling);
        let merge = |(left, right): &(String, String)| {
            may_occur(left) && may_occur(right) && spelled.contains(&[&**left, right].concat())
        };
        encode(&tables.build(token, merge)?, text)
    }
}

/// The file that the library reads, written straight from our tables: a `serde_json::Value` of the same
/// size would double the load time.
#[derive(Serialize)]
struct File<'a> {
    #[serde(flatten)]
    stages: &'a Value,
    model: Model<'a>,
}

#[derive(Serialize)]
struct Model<'a> {
    #[serde(flatten)]
    options: &'a Value,
    #[serde(serialize_with = "as_map")]
    vocab: Vec<&'a Entry>,
    merges: Vec<&'a (String, String)>,
}

fn as_map<S: Serializer>(entries: &[&Entry], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(entries.iter().map(|entry| (&entry.spelling, entry.id)))
}

impl Tables {
    /// Leaves out control tokens and their merges, so that no text can merge into one. Added tokens stay only
    /// where a merge mentions them.
    fn new(
        file: &'static str,
        mut stages: Value,
        tokens: Vec<Token>,
        mut merges: Vec<(String, String)>,
    ) -> Self {
        let options = stages.as_object_mut().and_then(|stages| stages.remove("model")).unwrap_or_default();
        let unknown = options["unk_token"].as_str();
        let is_unknown = |token: &Token| unknown == Some(&token.spelling);
        let mut whole: HashMap<String, (Kind, bool)> = (tokens.iter())
            .filter(|token| !matches!(token.kind, Kind::Normal | Kind::Byte) && !is_unknown(token))
            .map(|token| (token.spelling.clone(), (token.kind, false)))
            .collect();
        let mut first_bytes = [false; 256];
        whole
            .keys()
            .filter_map(|spelling| spelling.bytes().next())
            .for_each(|byte| first_bytes[byte as usize] = true);
        let suspect = |part: &str| part.bytes().next().is_some_and(|byte| first_bytes[byte as usize]);

        merges.retain(|(left, right)| {
            if !suspect(left) && !suspect(right) {
                return true;
            }
            let mut allowed = true;
            for part in [left, right, &format!("{left}{right}")] {
                if let Some((kind, mentioned)) = whole.get_mut(part) {
                    *mentioned = true;
                    allowed &= *kind == Kind::Added;
                }
            }
            allowed
        });
        let stays = |token: &Token| {
            matches!(token.kind, Kind::Normal | Kind::Byte)
                || whole.get(&token.spelling).is_none_or(|&state| state == (Kind::Added, true))
        };
        let entry = |(token, id): (Token, u32)| {
            let atom =
                token.kind == Kind::Byte || is_unknown(&token) || token.spelling.chars().nth(1).is_none();
            Entry { spelling: token.spelling, id, atom }
        };
        let vocab = tokens.into_iter().zip(0..).filter(|(token, _)| stays(token)).map(entry).collect();
        Self { file, stages, options, vocab, merges }
    }

    /// Whether every token that a text gets is spelled as a run of its atoms.
    fn has_excerpts(&self) -> bool {
        let affix = |key| self.options[key].as_str().is_some_and(|affix| !affix.is_empty());
        let atoms = || self.vocab.iter().filter(|entry| entry.atom).count();
        // Without merges, a word can be a token though one of its characters is not.
        let every_character = || self.options["byte_level"] == true && atoms() >= 256;
        !affix("continuing_subword_prefix")
            && !affix("end_of_word_suffix")
            && (self.options["ignore_merges"] != true || every_character())
    }

    fn whole(&self) -> Result<Library, TextError> {
        self.build(|_| true, |_| true)
    }

    fn build(
        &self,
        token: impl Fn(&Entry) -> bool,
        merge: impl Fn(&(String, String)) -> bool,
    ) -> Result<Library, TextError> {
        let vocab = self.vocab.iter().filter(|entry| token(entry)).collect();
        let merges = self.merges.iter().filter(|pair| merge(pair)).collect();
        let file = File { stages: &self.stages, model: Model { options: &self.options, vocab, merges } };
        tokenizers::from_json(&serde_json::to_string(&file).expect("keys are strings"))
            .map_err(|cause| TextError::damaged(self.file, cause))
    }
}
