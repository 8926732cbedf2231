//! Runs open language models on Metal, CUDA, Vulkan and CPU.
//!
//! Load a model, send a request, iterate over events:
//!
//! ```no_run
//! use fulmar::{Event, Options, Request};
//!
//! let model = fulmar::load("HuggingFaceTB/SmolLM2-135M-Instruct", &Options::default())?;
//! for event in model.generate(Request::user("Name three sea birds."))? {
//!     if let Event::Text(text) = event? {
//!         print!("{text}");
//!     }
//! }
//! # Ok::<(), fulmar::Error>(())
//! ```

mod device;
mod error;
mod load;
mod options;
mod perplexity;

pub use device::{open_device, tuning_store};
pub use error::Error;
pub use fulmar_core::{CacheFormat, Device, DeviceInfo, Sampling, attention};
pub use fulmar_engine::{Canceller, Constraint, EngineError, Finish, Logprobs, Sampled, Stats};
pub use fulmar_models::Format;
pub use fulmar_runtime::{
    Completion, Event, Model, Prompt, Reply, Request, RequestError, SamplingOptions, Speculation, Summary,
};
pub use fulmar_text::{Chat, Message, ReplyShape, Role, Tokenizer};
pub use load::{Loader, Loading, load};
pub use options::{DeviceChoice, Draft, Options};
pub use perplexity::{Comparison, Perplexity, Scoring};

#[cfg(doctest)]
#[doc = include_str!("../library.md")]
struct Manual;
