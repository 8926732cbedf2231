//! Shows what Fulmar makes of a text or a template. `scripts/check_text.py` compares that with other
//! implementations.
//!
//! Reads one JSON request per line and prints `{"Ok": …}` or `{"Err": …}` for each.

use std::error::Error;
use std::path::PathBuf;
use std::time::Instant;

use fulmar_text::{
    Chat, ChatTemplate, GgufVocabulary, Grammars, HubTokenizer, Message, Part, ReplyParser, ReplyShape, Role,
    TextError, Tokenizer, TokenizerSource, ToolCall,
};
use serde::Deserialize;
use serde_json::{Map, Value, json};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    /// Loads a folder's tokenizer, and answers with the seconds that took.
    Folder(PathBuf),
    /// Loads a folder's tokenizer by way of the GGUF metadata that `convert` writes.
    Converted(PathBuf),
    Gguf(Box<GgufVocabulary>),
    Encode(String),
    /// Answers with the count of a text's tokens, and the seconds that encoding took.
    TimeEncode(String),
    /// Follows `text` through a schema's grammar, and answers with the seconds taken to index the
    /// vocabulary, to compile, and by each token.
    TimeMasks {
        schema: Value,
        text: String,
    },
    Prompt(String),
    Decode(Vec<u32>),
    /// Encodes a chat of alternating user and assistant messages.
    Chat(Vec<String>),
    /// Has the template write a call of `tool`, and answers with the calls that the parser finds in it.
    Call {
        tool: Value,
        arguments: Value,
    },
    Render {
        template: String,
        variables: Map<String, Value>,
    },
}

fn answer(line: &str, tokenizer: &mut Tokenizer) -> Result<Value, Box<dyn Error>> {
    let hub = |folder: PathBuf| HubTokenizer::read(&folder).map(TokenizerSource::Hub);
    let source = match serde_json::from_str(line)? {
        Request::Folder(folder) => hub(folder)?,
        Request::Converted(folder) => {
            let source = hub(folder)?;
            TokenizerSource::Gguf(source.to_gguf(Tokenizer::new(&source)?.len())?)
        }
        Request::Gguf(vocabulary) => TokenizerSource::Gguf(*vocabulary),
        Request::Encode(text) => return Ok(json!(tokenizer.encode(&text)?)),
        Request::TimeEncode(text) => return Ok(json!(timed(|| Ok(tokenizer.encode(&text)?.len()))?)),
        Request::TimeMasks { schema, text } => return time_masks(tokenizer, schema, &text),
        Request::Prompt(text) => return Ok(json!(tokenizer.encode_prompt(&text)?)),
        Request::Decode(ids) => return Ok(json!(tokenizer.decode(&ids))),
        Request::Chat(texts) => {
            let roles = [Message::user, Message::assistant].into_iter().cycle();
            let chat = Chat::new(roles.zip(texts).map(|(role, text)| role(text)).collect());
            return Ok(json!(tokenizer.encode_chat(&chat)?));
        }
        Request::Call { tool, arguments } => return write_and_read(tokenizer, tool, arguments),
        Request::Render { template, variables } => {
            return Ok(json!(ChatTemplate::new(&template)?.evaluate(&variables)?));
        }
    };
    let (loaded, seconds) = timed(|| Tokenizer::new(&source))?;
    *tokenizer = loaded;
    Ok(json!(seconds))
}

fn timed<T>(work: impl FnOnce() -> Result<T, TextError>) -> Result<(T, f64), TextError> {
    let start = Instant::now();
    Ok((work()?, start.elapsed().as_secs_f64()))
}

fn time_masks(tokenizer: &Tokenizer, schema: Value, text: &str) -> Result<Value, Box<dyn Error>> {
    let shape = ReplyShape { schema: Some(schema), ..ReplyShape::default() };
    let (grammars, index) = timed(|| Grammars::new(tokenizer, tokenizer.end_tokens()))?;
    let (mut grammar, compile) = timed(|| grammars.compile(&[], &shape))?;
    let step = |token| Ok(timed(|| grammar.allowed().and_then(|_| grammar.advance(token)))?.1);
    let tokens: Result<Vec<f64>, TextError> = tokenizer.encode(text)?.into_iter().map(step).collect();
    Ok(json!([index, compile, tokens?]))
}

fn write_and_read(tokenizer: &Tokenizer, tool: Value, arguments: Value) -> Result<Value, Box<dyn Error>> {
    let (id, name) = (String::from("call_1"), tool["function"]["name"].as_str().unwrap_or_default().into());
    let mut chat = Chat { tools: vec![tool], ..Chat::new(vec![Message::user("U")]) };
    let prompt = tokenizer.encode_chat(&chat)?;
    chat.messages.extend([
        Message { tool_calls: vec![ToolCall { id: id.clone(), name, arguments }], ..Message::assistant("") },
        Message { tool_call_id: Some(id), ..Message::new(Role::Tool, "R") },
    ]);
    let whole = tokenizer.encode_chat(&chat)?;
    let (shared, reply) = whole.split_at(prompt.iter().zip(&whole).take_while(|(a, b)| a == b).count());
    let mut parser =
        ReplyParser::new(tokenizer, shared, ReplyShape { tools: chat.tools, ..ReplyShape::default() });
    let reply = reply.iter().take_while(|token| !tokenizer.end_tokens().contains(token));
    let mut parts: Vec<Part> = reply.flat_map(|&token| parser.push(token)).collect();
    parts.extend(parser.finish());
    let describe = |part| match part {
        Part::Call { name, arguments } => json!({"name": name, "arguments": arguments}),
        other => json!(format!("{other:?}")),
    };
    Ok(parts.into_iter().map(describe).collect())
}

fn main() -> std::io::Result<()> {
    let mut tokenizer = Tokenizer::bytes();
    for line in std::io::stdin().lines() {
        println!("{}", json!(answer(&line?, &mut tokenizer).map_err(|error| error.to_string())));
    }
    Ok(())
}
