//! The listener, the routes, and the state that requests share.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use axum::Router;
use axum::extract::{self, Request};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use fulmar_runtime::Model;
use serde_json::json;
use tokio::net::TcpSocket;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::error::{ApiError, Result, json_response};
use crate::metrics::Metrics;
use crate::protocol::serve;
use crate::{Config, anthropic, guard, metrics, openai, page};

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error("cannot listen on {address} ({cause}); pass another `--host` or `--port`")]
    Listen { address: String, cause: io::Error },

    #[error(
        "{0} is reachable from other machines; pass `--api-key`, or `--allow-unauthenticated` to let anyone in"
    )]
    Exposed(SocketAddr),

    #[error("the API key is empty or holds more than visible ASCII; pass another `--api-key`")]
    BadKey,

    #[error("the server failed: {0}")]
    Io(#[from] io::Error),
}

/// A bound port. Binding comes before the model is loaded, so that a mistake shows at once, but
/// connections are refused until it runs, so that a balancer passes over a replica that is loading.
pub struct Server {
    socket: TcpSocket,
    address: SocketAddr,
    config: Config,
}

pub(crate) struct State {
    pub model: Model,
    pub config: Config,
    pub metrics: Metrics,
    pub started: u64,
    places: Arc<Semaphore>,
}

impl Server {
    pub fn bind(config: Config) -> Result<Self, ServeError> {
        if config
            .api_key
            .as_ref()
            .is_some_and(|key| key.is_empty() || !key.bytes().all(|b| b.is_ascii_graphic()))
        {
            return Err(ServeError::BadKey);
        }
        let failed =
            |cause| ServeError::Listen { address: format!("{}:{}", config.host, config.port), cause };
        let host = config.host.trim_matches(['[', ']']);
        let addresses: Vec<SocketAddr> = (host, config.port).to_socket_addrs().map_err(failed)?.collect();
        if let Some(&address) = addresses.iter().find(|address| !address.ip().is_loopback())
            && config.api_key.is_none()
            && !config.allow_unauthenticated
        {
            return Err(ServeError::Exposed(address));
        }
        // Clients try both families for a name such as `localhost`, and scripts tend to assume IPv4.
        let address = addresses.into_iter().min_by_key(SocketAddr::is_ipv6);
        let socket = address.ok_or(io::ErrorKind::AddrNotAvailable.into()).and_then(bind).map_err(failed)?;
        Ok(Self { address: socket.local_addr()?, socket, config })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until Ctrl-C or SIGTERM, then lets running replies finish. A second signal ends them.
    pub fn run(self, model: Model) -> Result<(), ServeError> {
        self.run_until(model, signal)
    }

    /// [`Self::run`] with another source of signals.
    pub fn run_until(
        self,
        model: Model,
        mut signal: impl AsyncFnMut() -> io::Result<()>,
    ) -> Result<(), ServeError> {
        // The engine needs cores too. Templates and grammars recurse, so they get room to.
        let runtime = (tokio::runtime::Builder::new_multi_thread().enable_all())
            .worker_threads(
                std::thread::available_parallelism().map_or(2, |cores| (cores.get() / 2).clamp(2, 8)),
            )
            .max_blocking_threads(8)
            .thread_stack_size(32 << 20)
            .build()?;
        let (log, drain_timeout) = (self.config.log.clone(), self.config.drain_timeout);
        let (name, device, context) = (&model.name, &model.device, model.context());
        let ready =
            format!("serving {name} on {device} with a context of {context} at http://{}", self.address);
        let router = router(State::new(model, self.config));
        Ok(runtime.block_on(async {
            // Without this, each small event would wait for the client to acknowledge the last.
            let listener = self.socket.listen(1024)?.tap_io(|io| drop(io.set_nodelay(true)));
            let (drain, draining) = oneshot::channel();
            let serving =
                axum::serve(listener, router).with_graceful_shutdown(async { draining.await.unwrap_or(()) });
            let serving = tokio::spawn(serving.into_future());
            log(&ready);
            signal().await?;
            log("draining: running replies may finish, and a second signal ends them");
            drain.send(()).unwrap_or(());
            tokio::select! {
                served = serving => served?,
                () = tokio::time::sleep(drain_timeout) => Ok(()),
                again = signal() => again,
            }
        })?)
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // Lets a restarted server have its port back at once. On Windows it would let anyone share the port.
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    Ok(socket)
}

#[cfg(unix)]
async fn signal() -> io::Result<()> {
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    tokio::select! {
        _ = terminate.recv() => Ok(()),
        interrupted = tokio::signal::ctrl_c() => interrupted,
    }
}

#[cfg(not(unix))]
use tokio::signal::ctrl_c as signal;

impl State {
    fn new(mut model: Model, config: Config) -> Arc<Self> {
        model.defaults.sampling = config.defaults.sampling.or(&model.defaults.sampling);
        model.defaults.stop.extend(config.defaults.stop.iter().cloned());
        Arc::new(Self {
            places: Arc::new(Semaphore::new(config.max_requests.min(Semaphore::MAX_PERMITS))),
            metrics: Metrics::new(),
            started: crate::protocol::now(),
            model,
            config,
        })
    }

    /// Takes places in the queue for this many replies.
    pub fn admit(&self, replies: usize) -> Result<OwnedSemaphorePermit> {
        let limit = self.config.max_requests;
        let Some(count) = u32::try_from(replies).ok().filter(|_| replies <= limit) else {
            return Err(ApiError::field(
                "n",
                format!("makes {replies} replies; this server runs at most {limit}"),
            ));
        };
        self.places.clone().try_acquire_many_owned(count).map_err(|_| {
            let message = format!("the queue of {limit} replies is full; try again shortly");
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, message)
        })
    }
}

fn router(state: Arc<State>) -> Router {
    let refuse = |status: StatusCode, advice: &'static str| {
        move |request: Request| async move {
            let (method, path) = (request.method(), request.uri().path());
            ApiError::new(status, format!("there is no {method} {path:.200}; {advice}")).respond(path)
        }
    };
    (page::routes())
        .route("/health", get(health))
        .route("/metrics", get(metrics::serve))
        .route("/v1/models", get(openai::models))
        .route("/v1/models/{*name}", get(openai::model))
        .route("/v1/chat/completions", post(serve::<openai::ChatCompletion>))
        .route("/v1/completions", post(serve::<openai::Completion>))
        .route("/v1/responses", post(serve::<openai::Responses>))
        .route("/v1/messages", post(serve::<anthropic::Messages>))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .fallback(refuse(
            StatusCode::NOT_FOUND,
            "OpenAI clients need a base URL that ends in /v1, Anthropic's one that does not",
        ))
        .method_not_allowed_fallback(refuse(StatusCode::METHOD_NOT_ALLOWED, "use this path's other method"))
        .layer(axum::middleware::from_fn_with_state(state.clone(), guard::guard))
        .with_state(state)
}

async fn health(extract::State(state): extract::State<Arc<State>>) -> Response {
    // Queuing nothing fails only if the engine's thread is gone.
    match state.model.engine.submit_all([]) {
        Ok(_) => json_response(&json!({"status": "ok"})),
        Err(_) => {
            (StatusCode::SERVICE_UNAVAILABLE, json_response(&json!({"status": "stopped"}))).into_response()
        }
    }
}
