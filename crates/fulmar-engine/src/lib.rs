//! Fulmar's forward pass, cache pages and scheduler. It knows no device and no text.
//!
//! [`lower`] turns a model into a plan. Once a device has loaded that, an [`Engine`] runs it on a
//! thread of its own: [`Job`]s go in, and each gives a [`Stream`] of [`Output`]s. A job's tokens do
//! not depend on the other jobs, on the prefix cache or on timing.

mod cache;
pub mod draft;
mod engine;
mod error;
mod job;
mod lower;
mod pages;
mod scheduler;
mod sequence;
mod settings;
mod state;
mod stream;
pub mod testing;
mod worker;

pub use engine::{Engine, Stats};
pub use error::EngineError;
pub use fulmar_core::{Logprobs, log_total};
pub use job::{Constraint, Finish, Job, Output, Sampled, check_sampling};
pub use lower::{lower, lower_with};
pub use settings::Settings;
pub use stream::{Canceller, Stream};
