//! What chat completions and completions wrap around their choices.

use fulmar_runtime::{Model, Summary};
use fulmar_text::Tokenizer;
use serde_json::{Value, json};

use crate::error::Result;
use crate::fields::Fields;
use crate::options::{self, Ask, MAX_CHOICES};
use crate::protocol::{merged, now, object};
use crate::run::{Choice, new_id};

pub(super) struct Envelope {
    head: Value,
    pub tokenizer: Tokenizer,
    /// Replies per prompt, which share its tokens in the usage.
    pub choices: usize,
    streams_usage: bool,
    streams_timings: bool,
    pub has_logprobs: bool,
}

impl Envelope {
    /// Reads the options that the two APIs share. `objects` names a whole response and a chunk.
    pub fn read(
        body: &mut Fields,
        ask: &mut Ask,
        model: &Model,
        prefix: &str,
        objects: [&str; 2],
    ) -> Result<Self> {
        ask.choices = body.count("n", 1..=MAX_CHOICES)?.unwrap_or(1);
        ask.max_tokens = body.optional("max_completion_tokens")?.or(body.optional("max_tokens")?);
        ask.shape.schema = options::schema(body.object("response_format")?)?;
        let kind = objects[usize::from(ask.stream)];
        Ok(Self {
            head: json!({"id": new_id(prefix), "object": kind, "created": now(), "model": model.name}),
            tokenizer: model.tokenizer.clone(),
            choices: ask.choices,
            streams_usage: body.object("stream_options")?.flag("include_usage")?,
            streams_timings: body.flag("timings_per_token")?,
            has_logprobs: ask.logprobs.is_some(),
        })
    }

    pub fn whole(&self, choices: &[Choice], entry: impl Fn(&Choice) -> Value) -> Value {
        let entries: Vec<Value> =
            choices.iter().map(|choice| merged(ending(choice), entry(choice))).collect();
        let timings = timings(&choices[0].summary);
        merged(
            self.head.clone(),
            object([("choices", entries.into()), ("usage", self.usage(choices)), ("timings", timings)]),
        )
    }

    pub fn chunk(&self, index: usize, summary: &Summary, entry: Value) -> Value {
        let mut chunk = self.head.clone();
        chunk["choices"] = vec![merged(json!({"index": index, "finish_reason": null}), entry)].into();
        if self.streams_timings {
            chunk["timings"] = timings(summary);
        }
        chunk
    }

    pub fn last_chunk(&self, choice: &Choice, entry: Value) -> Value {
        self.chunk(choice.index, &choice.summary, merged(ending(choice), entry))
    }

    pub fn end(&self, outcome: &Result<Vec<Choice>>) -> Vec<Value> {
        let last = match outcome {
            Ok(choices) if self.streams_usage => {
                Some(merged(self.head.clone(), json!({"choices": [], "usage": self.usage(choices)})))
            }
            Ok(_) => None,
            Err(error) => Some(error.openai()),
        };
        last.into_iter().chain([json!("[DONE]")]).collect()
    }

    fn usage(&self, choices: &[Choice]) -> Value {
        let prompts = || choices.iter().step_by(self.choices).map(|choice| &choice.summary);
        let prompt: usize = prompts().map(|summary| summary.prompt_tokens).sum();
        let cached: usize = prompts().map(|summary| summary.cached_tokens).sum();
        let generated: usize = choices.iter().map(|choice| choice.summary.generated_tokens).sum();
        json!({
            "prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        })
    }
}

fn ending(choice: &Choice) -> Value {
    let reason = match choice.calls().next() {
        _ if choice.is_cut_short() => "length",
        Some(_) => "tool_calls",
        None => "stop",
    };
    json!({"index": choice.index, "finish_reason": reason})
}

/// Not part of OpenAI's API. The chat page shows these.
fn timings(summary: &Summary) -> Value {
    let rate = |tokens: usize, seconds: f64| (seconds > 0.0).then(|| tokens as f64 / seconds);
    json!({
        "prompt_tokens": summary.prompt_tokens,
        "cached_tokens": summary.cached_tokens,
        "generated_tokens": summary.generated_tokens,
        "prefill_tokens_per_sec": rate(summary.prompt_tokens - summary.cached_tokens, summary.prefill.as_secs_f64()),
        "decode_tokens_per_sec": rate(summary.generated_tokens.saturating_sub(1), summary.decode.as_secs_f64()),
        "speculation": summary.speculation.map(|s| json!({"rounds": s.rounds, "drafted": s.drafted, "accepted": s.accepted})),
    })
}
