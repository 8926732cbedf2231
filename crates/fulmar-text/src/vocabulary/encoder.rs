//! Encodes the text between added and control tokens.

use std::fmt::Display;

use serde_json::Value;

use super::ranked::Ranked;
use super::scored::Scored;
use super::{Rules, Vocabulary};
use crate::TextError;
use crate::error::one_line;

pub(crate) enum Encoder {
    Ranked(Box<Ranked>),
    Scored(Box<Scored>),
}

impl Encoder {
    /// With `defer`, slow tables wait until enough text needs them.
    pub fn new(vocabulary: Vocabulary, defer: bool) -> Result<Self, TextError> {
        Ok(match vocabulary.rules {
            Rules::Scored(ref scores) => Self::Scored(Box::new(Scored::new(&vocabulary, scores))),
            Rules::Ranked { pipeline, merges } => Self::Ranked(Box::new(Ranked::new(
                vocabulary.file,
                pipeline,
                vocabulary.tokens,
                merges,
                defer,
            )?)),
        })
    }

    /// `opens` says that nothing precedes `text`.
    pub fn encode(&self, text: &str, opens: bool, ids: &mut Vec<u32>) -> Result<(), TextError> {
        match self {
            Self::Scored(scored) => scored.encode(text, ids),
            Self::Ranked(ranked) => ranked.encode(text, opens, ids)?,
        }
        Ok(())
    }
}

/// Brings the stages of a `tokenizer.json`, in any version, into the form that [`Rules::Ranked`] holds.
pub(super) fn pipeline(stages: &Value) -> Result<Value, TextError> {
    let unsupported =
        |cause: &dyn Display| TextError::Unsupported(format!("this tokenizer ({})", one_line(cause)));
    let canonical = tokenizers::canonicalize_str(&stages.to_string()).map_err(|cause| unsupported(&cause))?;
    serde_json::from_str(&canonical).map_err(|cause| unsupported(&cause))
}
