//! `fulmar run`: one reply.

use super::{
    Failure, Outcome, input,
    options::{ModelArgs, ReplyArgs},
    reply::Printer,
    terminal::{displayable, note, print_line},
};
use fulmar::{Completion, Draft, Finish, Message, Model, Options, Prompt, ReplyShape, Request, Speculation};
use fulmar_bench::Timings;
use fulmar_text::{Part, ReplyParser};
use serde_json::{Value, json};
use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
};

/// Bytes of prompt up to which loading defers work. A longer one would need it done before its first token.
const SHORT_PROMPT: usize = 512;

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    model: ModelArgs,
    /// The message; without one, or with `-`, it is read from standard input
    prompt: Option<String>,
    /// Continue the text as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system", "template_arg"])]
    raw: bool,
    /// Go on when the context is full, forgetting the oldest tokens
    #[arg(long)]
    rolling: bool,
    /// Make the reply match this JSON Schema; it is printed when whole, without any reasoning
    #[arg(long, value_name = "FILE", conflicts_with_all = ["ignore_eos", "stop"])]
    json_schema: Option<PathBuf>,
    /// Print one JSON object, with token ids and timings, in place of the text
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    reply: ReplyArgs,
}

impl Run {
    pub fn run(self) -> Outcome {
        let schema = self.json_schema.as_deref().map(read_schema).transpose()?;
        let text = self.text()?;
        let mut request =
            Request { rolling: self.rolling, remember: false, ..self.reply.request(self.prompt(&text)?)? };
        let options = self.model.options(self.reply.draft.or(Draft::default()));
        let model =
            self.model.load(&Options { defer: schema.is_none() && text.len() <= SHORT_PROMPT, ..options })?;
        let prompt = model.encode(&request.prompt)?;
        let shape = ReplyShape { schema, ..ReplyShape::default() };
        request.constraint = model.constraint(&prompt, &shape)?;
        request.prompt = Prompt::Tokens(prompt);
        let (mut reply, mut printer) = (model.generate(request)?, Printer::new(&model, self.rolling));
        let streamed = !self.json && shape.schema.is_none();
        let Completion { mut text, tokens, summary } = printer.follow(&mut reply, streamed)?;
        if shape.schema.is_some() {
            text = answer(&model, reply.prompt_tokens(), &tokens, shape);
        }

        if self.json {
            let mut object = json!({
                "text": text,
                "prompt_token_ids": reply.prompt_tokens(),
                "token_ids": tokens,
                "finish_reason": match summary.finish {
                    Finish::Stop => "stop",
                    Finish::Length => "length",
                    Finish::Cancelled => "cancelled",
                },
                "seed": summary.seed,
                "device": model.device.to_string(),
                "timings": Timings::of_reply(&model, &summary),
            });
            if let Some(Speculation { rounds, drafted, accepted }) = summary.speculation {
                object["speculation"] = json!({ "rounds": rounds, "drafted": drafted, "accepted": accepted });
            }
            print_line(object)?;
        } else {
            if !streamed {
                print_line(displayable(text))?;
            }
            printer.report(&summary);
        }
        let full = !self.rolling && summary.prompt_tokens + summary.generated_tokens == model.context();
        if full && summary.finish == Finish::Length {
            let context = model.context();
            note(format_args!(
                "note: the context of {context} tokens is full; `--rolling` goes on beyond it"
            ));
        }
        match summary.finish {
            Finish::Cancelled => Err(Failure::Interrupted),
            Finish::Length if self.json_schema.is_some() && !self.json => Err(Failure::of(
                "the reply was cut short and may not match the schema; raise `--max-tokens` or `--context`",
            )),
            Finish::Stop | Finish::Length => Ok(()),
        }
    }

    fn text(&self) -> Outcome<String> {
        Ok(match self.prompt.as_deref() {
            None | Some("-") => {
                if io::stdin().is_terminal() {
                    note("Type the prompt, then press Ctrl-D on an empty line.");
                }
                let text = input::read("-".as_ref())?;
                if self.raw { text } else { text.trim_end_matches('\n').into() }
            }
            Some(text) => text.into(),
        })
    }

    fn prompt(&self, text: &str) -> Outcome<Prompt> {
        if self.raw {
            return Ok(Prompt::Text(text.into()));
        }
        if text.trim().is_empty() {
            return Err(Failure::Usage(
                "the prompt is empty; give one as an argument or on standard input".into(),
            ));
        }
        let mut chat = self.reply.chat();
        chat.messages.push(Message::user(text));
        Ok(Prompt::Chat(chat))
    }
}

/// A reply's text without its reasoning.
fn answer(model: &Model, prompt: &[u32], reply: &[u32], shape: ReplyShape) -> String {
    let (mut parser, ends) = (ReplyParser::new(&model.tokenizer, prompt, shape), model.end_tokens());
    let mut parts: Vec<_> =
        reply.iter().filter(|id| !ends.contains(id)).flat_map(|&id| parser.push(id)).collect();
    parts.extend(parser.finish());
    parts.into_iter().filter_map(|part| if let Part::Text(text) = part { Some(text) } else { None }).collect()
}

fn read_schema(path: &Path) -> Outcome<Value> {
    let invalid = |error| Failure::Error(format!("{} is not JSON: {error}; correct it", path.display()));
    serde_json::from_str(&input::read(path)?).map_err(invalid)
}
