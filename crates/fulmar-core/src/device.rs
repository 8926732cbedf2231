//! The contract between the engine and a back end.

pub mod probe;

use crate::{
    Picked, Plan, Step,
    attention::{AttentionError, Inputs},
};
use probe::{Choices, Probe, Versions};
use std::fmt;

/// A processor that can run plans.
pub trait Device: Send + Sync {
    fn info(&self) -> DeviceInfo;

    /// Packs the plan's weights for this device. Refuses before reading any if they cannot fit.
    fn load(
        &self,
        plan: &Plan,
        options: &LoadOptions,
        progress: Progress,
    ) -> Result<Box<dyn Executor>, DeviceError>;

    /// `None` if it has nothing to tune.
    fn versions(&self) -> Option<Versions> {
        None
    }

    /// Measures how many bytes per second kernels can read from memory.
    fn bandwidth(&self) -> Result<f64, DeviceError>;

    /// Attention on the caller's own tensors, which [`attention`](crate::attention) describes. The
    /// result has the shape of the queries.
    fn attention(&self, _inputs: &Inputs) -> Result<Vec<f32>, AttentionError> {
        Err(DeviceError::Unusable(format!("{} has no attention function; use the CPU", self.info())).into())
    }
}

/// A plan loaded on a device, with its cache.
pub trait Executor: Send {
    fn capacity(&self) -> Capacity;

    /// Queues a step that is within the capacity.
    ///
    /// Cache memory is allocated as steps name higher page or slot numbers, so use the lowest free ones.
    /// After an error the step is not queued, and the executor stays usable.
    fn submit(&mut self, step: &Step) -> Result<(), DeviceError>;

    /// Waits for the oldest queued step and returns one result per pick. After an error that step is
    /// gone, and what it wrote to the cache is undefined.
    fn collect(&mut self) -> Result<Vec<Picked>, DeviceError>;

    /// The most bytes of device memory held so far: weights, cache and scratch.
    fn peak_memory(&self) -> u64;

    /// Access for the profiler and the tuner, if the back end has any.
    fn probe(&mut self) -> Option<&mut dyn Probe> {
        None
    }
}

/// Told the bytes done and the bytes in all, from any thread.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    /// `cpu`, `cuda`, `vulkan` or `metal`.
    pub backend: &'static str,
    /// The chip.
    pub name: String,
    /// The kernels in use: instruction set and threads, or shader language and matrix units.
    pub kernels: String,
    /// Whether a CPU is imitating a GPU.
    pub software: bool,
}

#[derive(Clone, Debug)]
pub struct LoadOptions {
    /// The longest sequence that a step will reach.
    pub context: usize,
    pub cache: CacheFormat,
    /// A cap on weights, cache and scratch together, below what the device has free.
    pub memory: Option<u64>,
    /// Fills fresh scratch and cache memory with NaN, so that a check notices unwritten outputs.
    pub poison: bool,
    /// What the tuner found, in place of the back end's defaults.
    pub choices: Choices,
    /// Asks for the first step soon, even if that delays the second. It changes no result.
    pub defer: bool,
}

/// How cached keys and values are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum CacheFormat {
    /// The 16-bit floats that suit the device: bf16 where its kernels multiply in bf16, else f16.
    #[default]
    Auto,
    Bf16,
    /// Signed bytes, with an `f32` scale per token and head.
    Q8,
    /// e4m3 floats, with an `f32` scale per token and head.
    Fp8,
}

/// The largest steps that an executor takes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// Rows in a prefill step; a multiple of the page size.
    pub prefill_rows: usize,
    /// Rows in a decode step. Also the most segments, and the most picks, in any step. With recurrent
    /// layers, at least a page.
    pub decode_rows: usize,
    /// Bytes that the cache may grow to.
    pub cache_bytes: u64,
    /// Per pool, the bytes that one page takes over all its layers. Memory is not returned: a pool
    /// holds every page up to the highest number named so far.
    pub page_bytes: Vec<u64>,
    /// The bytes that one slot of recurrent state takes over all layers; 0 if there is none. Slots are
    /// allocated like pages, out of the same `cache_bytes`.
    pub slot_bytes: u64,
    /// Page and slot numbers stay below this, whatever memory is left.
    pub pages: usize,
    /// Steps that may be queued at once: 1 if `submit` does the work, else 2.
    pub queue: usize,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum DeviceError {
    #[error("{what} needs {needed}, but {device} has {free} free; {remedy}")]
    OutOfMemory {
        what: &'static str,
        needed: Gigabytes,
        free: Gigabytes,
        device: String,
        remedy: &'static str,
    },

    /// The device is missing or cannot run this. The text gives the cause and a remedy.
    #[error("{0}")]
    Unusable(String),

    #[error("{device} failed: {cause}; run `fulmar doctor`, or choose another `--device`")]
    Failed { device: String, cause: String },
}

/// A byte count that prints in gigabytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gigabytes(pub u64);

impl DeviceError {
    pub fn model_too_large(needed: u64, free: u64, device: &DeviceInfo) -> Self {
        let remedy = "choose a smaller model or quantisation, or another `--device`";
        Self::out_of_memory("the model", needed, free, device, remedy)
    }

    pub fn cache_too_large(needed: u64, free: u64, device: &DeviceInfo) -> Self {
        Self::out_of_memory("the cache", needed, free, device, "pass a smaller `--context`")
    }

    fn out_of_memory(
        what: &'static str,
        needed: u64,
        free: u64,
        device: &DeviceInfo,
        remedy: &'static str,
    ) -> Self {
        Self::OutOfMemory {
            what,
            needed: Gigabytes(needed),
            free: Gigabytes(free),
            device: device.to_string(),
            remedy,
        }
    }
}

impl LoadOptions {
    pub fn new(context: usize) -> Self {
        let (cache, choices) = (CacheFormat::default(), Choices::new());
        Self { context, cache, memory: None, poison: false, choices, defer: false }
    }
}

impl CacheFormat {
    /// Bytes for one key, or one value, of `size` elements.
    pub fn head_bytes(self, size: usize) -> usize {
        match self {
            Self::Auto | Self::Bf16 => 2 * size,
            Self::Q8 | Self::Fp8 => size + 4,
        }
    }
}

impl fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.backend, self.name)
    }
}

impl fmt::Display for Gigabytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gigabytes = self.0 as f64 / 1e9;
        write!(f, "{gigabytes:.*} GB", if gigabytes < 0.1 { 4 } else { 2 })
    }
}
