//! The vocabulary that Fulmar's crates share.
//!
//! A loader produces a [`Description`]. The engine lowers it to a [`Plan`] of fused operations,
//! which a [`Device`] loads into an [`Executor`] that runs one [`Step`] at a time. [`reference`]
//! defines what every operation means, and [`check`] compares a device with it.

pub mod attention;
pub mod check;
mod description;
mod device;
mod draft;
pub mod host;
mod layout;
mod logprobs;
mod matrix;
mod plan;
pub mod random;
pub mod reference;
pub mod sampling;
mod step;

pub use description::{
    Activation, Adjust, Attention, Block, BlockDrafter, ChainDrafter, Convolution, DeltaNet, DeltaRule,
    Description, DraftLayer, Drafter, Ends, Experts, FeedForward, GroupNorm, Heads, Injection, KeyValue,
    LayerInputs, Linear, Mixer, Mlp, Norm, Residual, Rope, Router, Routing, Selector, SharedExpert, Vector,
};
pub use device::{
    CacheFormat, Capacity, Device, DeviceError, DeviceInfo, Executor, Gigabytes, LoadOptions, Progress, probe,
};
pub use draft::{Draft, Guessing, Shortlist};
pub use layout::{Code, Float, Layout, Nesting, Quant, Row, Scale};
pub use logprobs::{Logprobs, log_total};
pub use matrix::{Bytes, Matrix, Source};
pub use plan::{Attend, Join, Op, Plan, Pool, Sight, stages};
pub use sampling::Sampling;
pub use step::{PAGE, PageCopy, Phase, Pick, Picked, Seen, Segment, Slots, Step, TENTATIVE, Token};
