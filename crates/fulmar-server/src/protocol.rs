//! What an API has to supply, and the handler that serves any of them.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::body::Body;
use axum::extract::{self, Request};
use axum::http::{StatusCode, header};
use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use fulmar_runtime::{Model, Summary};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokio::sync::mpsc;

use crate::error::{ApiError, Result, json_response, json_text};
use crate::fields::Fields;
use crate::options::Ask;
use crate::run::{Choice, Run, Update};
use crate::server::State;

/// A client that stalls this long in the middle of its body is cut off.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(30);

/// One request to one API. The events of a stream are JSON values.
pub(crate) trait Protocol: Sized + Send + Sync + 'static {
    fn read(body: Fields, model: &Model) -> Result<(Self, Ask)>;

    /// The response to a request that does not stream.
    fn whole(&self, choices: &[Choice]) -> Value;

    /// The first events of a stream, given each reply's prompt length.
    fn begin(&self, replies: &[Summary]) -> Vec<Value>;

    fn update(&self, choice: &Choice, update: Update) -> Vec<Value>;

    /// The last events of a stream.
    fn end(&self, outcome: &Result<Vec<Choice>>) -> Vec<Value>;
}

pub(crate) async fn serve<P: Protocol>(
    extract::State(state): extract::State<Arc<State>>,
    request: Request,
) -> Response {
    let path = request.uri().path().to_owned();
    respond::<P>(state, request).await.unwrap_or_else(|error| error.respond(&path))
}

async fn respond<P: Protocol>(state: Arc<State>, request: Request) -> Result<Response> {
    let (protocol, streams, runs) = prepare(state, request, |state, body| {
        let (protocol, ask) = P::read(body, &state.model)?;
        Ok((protocol, ask.stream, Run::start_all(state, ask)?))
    })
    .await?;
    if streams {
        return Ok(stream_events(protocol, runs));
    }
    // When the client leaves, this future is dropped, and the runs with it.
    let choices = try_join_all(runs.into_iter().map(|run| run.complete(&|_, _| {}))).await?;
    Ok(json_response(&protocol.whole(&choices)))
}

/// Reads the body and hands it to `work` on a thread where it may take its time.
pub(crate) async fn prepare<T: Send + 'static>(
    state: Arc<State>,
    request: Request,
    work: impl FnOnce(&Arc<State>, Fields) -> Result<T> + Send + 'static,
) -> Result<T> {
    let body = read_body(request.into_body(), state.config.max_body_bytes).await?;
    // Waiting for a thread is waiting in the queue.
    let place = state.admit(1)?;
    let task = tokio::task::spawn_blocking(move || {
        drop(place);
        work(&state, Fields::parse(&body)?)
    });
    task.await
        .map_err(|_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the request could not be prepared"))?
}

async fn read_body(body: Body, limit: usize) -> Result<Vec<u8>> {
    let stalled = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body stopped arriving; send it again");
    let (mut chunks, mut bytes, mut length) = (body.into_data_stream(), Vec::new(), 0);
    while let Some(chunk) = tokio::time::timeout(UPLOAD_TIMEOUT, chunks.next()).await.map_err(stalled)? {
        let chunk = chunk.map_err(|_| ApiError::new(StatusCode::BAD_REQUEST, "the body is incomplete"))?;
        length += chunk.len();
        // Most clients read no response until they have sent everything, so some excess is discarded.
        match length {
            _ if length <= limit => bytes.extend_from_slice(&chunk),
            _ if length / 4 > limit => break,
            _ => {}
        }
    }
    if length > limit {
        let message = format!("the body is over {limit} bytes; shorten it or raise `--max-body-mb`");
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    Ok(bytes)
}

/// Generation runs in a task of its own and never waits for the client, so a slow reader keeps neither
/// cache pages nor a place in the queue.
fn stream_events(protocol: impl Protocol, runs: Vec<Run>) -> Response {
    let (sender, mut receiver) = mpsc::unbounded_channel::<Vec<Value>>();
    tokio::spawn(async move {
        // Sending fails only once the client has left, which ends the task below.
        let send = |events| drop(sender.send(events));
        send(protocol.begin(&runs.iter().map(|run| run.summary().clone()).collect::<Vec<_>>()));
        let notify = |choice: &Choice, update: Update| send(protocol.update(choice, update));
        tokio::select! {
            outcome = try_join_all(runs.into_iter().map(|run| run.complete(&notify))) => send(protocol.end(&outcome)),
            () = sender.closed() => {}
        }
    });
    let values = stream::poll_fn(move |context| receiver.poll_recv(context)).flat_map(stream::iter);
    let events = values.enumerate().map(|(number, value)| Ok::<_, Infallible>(event(number, value)));
    let headers = [(header::HeaderName::from_static("x-accel-buffering"), "no")];
    (headers, Sse::new(events).keep_alive(KeepAlive::new())).into_response()
}

/// An event is named after its `type`, numbered if it has a place for that, and bare if it is a string.
fn event(number: usize, mut value: Value) -> Event {
    if let Some(place) = value.get_mut("sequence_number") {
        *place = number.into();
    }
    match (&value, value["type"].as_str()) {
        (Value::String(text), _) => Event::default().data(text),
        (_, Some(name)) => Event::default().event(name).data(json_text(&value)),
        (_, None) => Event::default().data(json_text(&value)),
    }
}

/// Seconds since 1970.
pub(crate) fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

/// An object that takes its values as they are. `json!` would copy each, with all that it holds.
pub(crate) fn object<const N: usize>(fields: [(&str, Value); N]) -> Value {
    fields.into_iter().collect()
}

/// `base` with the fields of `more` added.
pub(crate) fn merged(mut base: Value, more: Value) -> Value {
    if let (Value::Object(base), Value::Object(more)) = (&mut base, more) {
        base.extend(more);
    }
    base
}
