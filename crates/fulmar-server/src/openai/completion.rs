//! `POST /v1/completions`

use fulmar_runtime::{Model, Prompt, Summary};
use serde::Deserialize;
use serde_json::{Value, json};

use super::envelope::Envelope;
use crate::error::Result;
use crate::fields::Fields;
use crate::options::{Ask, MAX_LOGPROBS};
use crate::protocol::{Protocol, object};
use crate::run::{Choice, Update};

pub(crate) struct Completion {
    envelope: Envelope,
    /// Each prompt's text, if the client wants it back.
    echoes: Vec<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
enum Prompts {
    Text(String),
    Texts(Vec<String>),
    Tokens(Vec<u32>),
    Batches(Vec<Vec<u32>>),
}

impl Protocol for Completion {
    fn read(mut body: Fields, model: &Model) -> Result<(Self, Ask)> {
        let mut ask = Ask::read(&mut body, "stop")?;
        ask.logprobs = body.count("logprobs", 0..=MAX_LOGPROBS)?;
        let envelope = Envelope::read(&mut body, &mut ask, model, "cmpl-", ["text_completion"; 2])?;
        ask.prompts = match body.required("prompt")? {
            Prompts::Text(text) => vec![Prompt::Text(text)],
            Prompts::Texts(texts) if texts.is_empty() => {
                return Err(body.invalid("prompt", "is an empty list"));
            }
            Prompts::Texts(texts) => texts.into_iter().map(Prompt::Text).collect(),
            Prompts::Tokens(tokens) => vec![Prompt::Tokens(tokens)],
            Prompts::Batches(batches) => batches.into_iter().map(Prompt::Tokens).collect(),
        };
        let echo = body.flag("echo")?;
        if echo && ask.logprobs.is_some() {
            return Err(body.invalid("echo", "cannot go with `logprobs`; `fulmar perplexity` scores a text"));
        }
        let text = |prompt: &Prompt| match prompt {
            Prompt::Text(text) if echo => text.clone(),
            Prompt::Tokens(tokens) if echo => model.tokenizer.decode(tokens),
            _ => String::new(),
        };
        body.only("best_of", json!(ask.choices))?;
        body.only("suffix", json!(""))?;
        body.finish(&super::HARMLESS)?;
        Ok((Self { envelope, echoes: ask.prompts.iter().map(text).collect() }, ask))
    }

    fn whole(&self, choices: &[Choice]) -> Value {
        self.envelope.whole(choices, |choice| {
            let text = self.echo(choice.index).to_owned() + &choice.text();
            object([("text", text.into()), ("logprobs", self.logprobs(choice, 0))])
        })
    }

    fn begin(&self, replies: &[Summary]) -> Vec<Value> {
        let echoed = replies.iter().enumerate().filter(|&(index, _)| !self.echo(index).is_empty());
        echoed
            .map(|(index, summary)| self.envelope.chunk(index, summary, json!({"text": self.echo(index)})))
            .collect()
    }

    fn update(&self, choice: &Choice, update: Update) -> Vec<Value> {
        let entry = |text: &str| {
            object([("text", text.into()), ("logprobs", self.logprobs(choice, choice.reported))])
        };
        match update {
            Update::Delta(piece) => vec![self.envelope.chunk(choice.index, &choice.summary, entry(piece))],
            Update::Done => vec![self.envelope.last_chunk(choice, entry(""))],
            Update::Open | Update::Close => Vec::new(),
        }
    }

    fn end(&self, outcome: &Result<Vec<Choice>>) -> Vec<Value> {
        self.envelope.end(outcome)
    }
}

impl Completion {
    fn echo(&self, index: usize) -> &str {
        &self.echoes[index / self.envelope.choices]
    }

    /// Offsets count characters from the start of the reply.
    fn logprobs(&self, choice: &Choice, from: usize) -> Value {
        let bytes = |token: u32| self.envelope.tokenizer.token_bytes(token);
        let text = |token: u32| String::from_utf8_lossy(bytes(token)).into_owned();
        let characters =
            |token: u32| bytes(token).iter().filter(|byte| !(0x80..0xC0).contains(*byte)).count();
        let entries = &choice.logprobs[from..];
        let offsets = choice
            .logprobs
            .iter()
            .scan(0, |end, &(token, _)| Some(std::mem::replace(end, *end + characters(token))));
        let top = |top: &[(u32, f32)]| {
            top.iter().rev().map(|&(token, logprob)| (text(token), logprob)).collect::<Value>()
        };
        let table = || {
            json!({
                "tokens": entries.iter().map(|&(token, _)| text(token)).collect::<Value>(),
                "token_logprobs": entries.iter().map(|(_, logprobs)| logprobs.chosen).collect::<Value>(),
                "top_logprobs": entries.iter().map(|(_, logprobs)| top(&logprobs.top)).collect::<Value>(),
                "text_offset": offsets.skip(from).collect::<Value>(),
            })
        };
        self.envelope.has_logprobs.then(table).into()
    }
}
