//! `POST /v1/chat/completions`

use fulmar_runtime::{Model, Summary};
use fulmar_text::{Chat, Message, Role, ToolCall};
use serde_json::{Value, json};

use super::envelope::Envelope;
use crate::error::Result;
use crate::fields::Fields;
use crate::options::{self, Ask, MAX_LOGPROBS};
use crate::protocol::{Protocol, merged, object};
use crate::run::{Block, Choice, Update};

pub(crate) struct ChatCompletion(Envelope);

impl Protocol for ChatCompletion {
    fn read(mut body: Fields, model: &Model) -> Result<(Self, Ask)> {
        let mut ask = Ask::read(&mut body, "stop")?;
        ask.logprobs = body.count("top_logprobs", 0..=MAX_LOGPROBS)?.filter(|&top| top > 0);
        ask.logprobs = ask.logprobs.or(body.flag("logprobs")?.then_some(0));
        ask.shape.single_call = body.optional("parallel_tool_calls")? == Some(false);
        let objects = ["chat.completion", "chat.completion.chunk"];
        let envelope = Envelope::read(&mut body, &mut ask, model, "chatcmpl-", objects)?;

        let (tools, choice) = super::tools(&mut body)?;
        let effort = body.optional("reasoning_effort")?;
        let chat = Chat {
            messages: body.objects("messages")?.into_iter().map(message).collect::<Result<_>>()?,
            arguments: options::template_arguments(&mut body, effort)?,
            continue_last: body.flag("continue_final_message")?,
            tools,
        };
        body.only("add_generation_prompt", json!(!chat.continue_last))?;
        body.only("modalities", json!(["text"]))?;
        body.only("verbosity", json!("medium"))?;
        ask.set_chat(chat, choice, "messages")?;
        body.finish(&super::HARMLESS)?;
        Ok((Self(envelope), ask))
    }

    fn whole(&self, choices: &[Choice]) -> Value {
        self.0.whole(choices, |choice| {
            let (text, reasoning) = (choice.text(), choice.reasoning());
            let calls: Vec<Value> =
                choice.calls().map(|call| tool_call(call, &call.arguments.to_string())).collect();
            let content = (!text.is_empty() || calls.is_empty()).then_some(text);
            let mut message = json!({"role": "assistant", "content": content});
            if !reasoning.is_empty() {
                message["reasoning_content"] = reasoning.into();
            }
            if !calls.is_empty() {
                message["tool_calls"] = calls.into();
            }
            object([("message", message), ("logprobs", self.logprobs(choice, 0))])
        })
    }

    fn begin(&self, replies: &[Summary]) -> Vec<Value> {
        let opening = json!({"delta": {"role": "assistant", "content": ""}});
        replies
            .iter()
            .enumerate()
            .map(|(index, summary)| self.0.chunk(index, summary, opening.clone()))
            .collect()
    }

    fn update(&self, choice: &Choice, update: Update) -> Vec<Value> {
        let logprobs = || self.logprobs(choice, choice.reported);
        let position = || json!({"index": choice.calls().count() - 1});
        let (delta, logprobs) = match (update, choice.blocks.last()) {
            (Update::Done, _) => {
                return vec![self.0.last_chunk(choice, json!({"delta": {}, "logprobs": logprobs()}))];
            }
            (Update::Open, Some(Block::Call(call))) => {
                (json!({"tool_calls": [merged(position(), tool_call(call, ""))]}), Value::Null)
            }
            (Update::Delta(piece), Some(Block::Call(_))) => (
                json!({"tool_calls": [merged(position(), json!({"function": {"arguments": piece}}))]}),
                logprobs(),
            ),
            (Update::Delta(piece), Some(Block::Reasoning(_))) => {
                (json!({"reasoning_content": piece}), logprobs())
            }
            (Update::Delta(piece), _) => (json!({"content": piece}), logprobs()),
            (Update::Open | Update::Close, _) => return Vec::new(),
        };
        vec![self.0.chunk(choice.index, &choice.summary, object([("delta", delta), ("logprobs", logprobs)]))]
    }

    fn end(&self, outcome: &Result<Vec<Choice>>) -> Vec<Value> {
        self.0.end(outcome)
    }
}

impl ChatCompletion {
    fn logprobs(&self, choice: &Choice, from: usize) -> Value {
        let entry = |token: u32, logprob: f32| {
            let bytes = self.0.tokenizer.token_bytes(token);
            object([
                ("token", String::from_utf8_lossy(bytes).into()),
                ("logprob", logprob.into()),
                ("bytes", bytes.into()),
            ])
        };
        let content = choice.logprobs[from..].iter().map(|(token, logprobs)| {
            let top: Value = logprobs.top.iter().map(|&(token, logprob)| entry(token, logprob)).collect();
            merged(entry(*token, logprobs.chosen), object([("top_logprobs", top)]))
        });
        self.0.has_logprobs.then(|| object([("content", content.collect())])).into()
    }
}

fn tool_call(call: &ToolCall, arguments: &str) -> Value {
    json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}})
}

fn message(mut fields: Fields) -> Result<Message> {
    let call =
        |mut entry: Fields| super::call(entry.optional("id")?.unwrap_or_default(), super::function(entry)?);
    let role = options::role(&mut fields)?;
    fields.only("function_call", Value::Null)?;
    Ok(Message {
        role,
        content: fields.text("content")?,
        reasoning: fields.optional("reasoning_content")?.or(fields.optional("reasoning")?),
        tool_calls: fields.objects("tool_calls")?.into_iter().map(call).collect::<Result<_>>()?,
        tool_call_id: fields.optional("tool_call_id")?.filter(|_| role == Role::Tool),
        name: fields.optional("name")?,
    })
}
