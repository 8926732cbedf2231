//! What the back end needs from a GPU API: memory, compiled kernels, and an ordered queue.

mod cublas;
pub mod cuda;
#[cfg_attr(target_os = "macos", path = "metal.rs")]
#[cfg_attr(not(target_os = "macos"), path = "vulkan.rs")]
mod native;
pub mod nvrtc;
mod spirv;
pub mod wgpu;
mod wgpu_queue;

use crate::kernels::{Isa, Kernel, gemm::Cooperative};
use cubecl::ir::{DeviceIdentity, DeviceProperties, HardwareProperties, MemoryDeviceProperties};
use fulmar_core::{DeviceInfo, probe::Choices};
use std::{any::Any, sync::Arc};

/// A failure's cause, in the API's words.
pub type Result<T> = std::result::Result<T, String>;

/// What a device can do.
#[derive(Clone, Debug)]
pub struct Target {
    pub info: DeviceInfo,
    /// The driver's and compiler's versions. Remembered checks and compiled kernels are tied to it.
    pub driver: String,
    pub isa: Isa,
    /// It has `wgmma`.
    pub hopper: bool,
    pub products: Products,
    /// The narrowest that a plane may be.
    pub plane: usize,
    /// Multiprocessors, or a guess where the API does not tell.
    pub processors: usize,
    /// The most units in a workgroup.
    pub units: usize,
    pub shared_bytes: usize,
    pub buffer_bytes: u64,
    /// What the tuner chose for one loaded plan. A launcher's own target has none.
    pub choices: Choices,
}

/// How prefill multiplies large matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Products {
    Cublas,
    Cooperative(Cooperative),
    /// With the decoding kernel, a few rows per workgroup.
    Narrow,
}

/// An object that belongs to one launcher, which alone knows its type.
#[derive(Clone)]
pub struct Handle(Arc<dyn Any + Send + Sync>);

impl Handle {
    pub fn new(object: impl Any + Send + Sync) -> Self {
        Self(Arc::new(object))
    }

    fn get<T: Any>(&self) -> &T {
        self.0.downcast_ref().expect("a handle goes back to the launcher that made it")
    }
}

#[derive(Clone)]
pub struct Buffer {
    pub handle: Handle,
    pub bytes: u64,
    /// Kernels only read it, so it needs no barriers.
    pub constant: bool,
}

/// One item of work. `K` is a kernel's configuration, or its compiled form.
pub enum Command<K> {
    Launch {
        kernel: K,
        grid: [usize; 3],
        buffers: Vec<Buffer>,
    },
    Cublas(Product),
    /// A good place to end a submission, so that none runs long enough to trip a watchdog.
    Break,
}

/// `output = input * weightsᵀ + bias` on row-major bf16, from cuBLAS. Pairs are a buffer and a byte offset.
pub struct Product {
    pub shape: ProductShape,
    pub rows: usize,
    pub input: Buffer,
    pub weights: (Buffer, usize),
    /// Of the output's type.
    pub bias: Option<(Buffer, usize)>,
    pub output: (Buffer, usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProductShape {
    pub features: usize,
    pub columns: usize,
    /// Elements between rows of the output.
    pub stride: usize,
    /// The output is `f32`, and is added to.
    pub residual: bool,
    /// The row count that the algorithm is chosen for. Using one for all counts keeps rounding the same.
    pub tuned_rows: usize,
}

pub trait Launcher: Send + Sync {
    fn target(&self) -> &Target;
    fn free_memory(&self) -> Result<u64>;
    fn allocate(&self, bytes: u64, constant: bool) -> Result<Handle>;
    /// Compiles a kernel to bytes that can be kept on disk.
    fn translate(&self, kernel: &dyn Kernel) -> Result<Vec<u8>>;
    fn load(&self, kernel: &dyn Kernel, code: &[u8]) -> Result<Handle>;
    fn queue(&self) -> Result<Box<dyn Queue>>;
}

/// Work that runs in the order given. Dropping it waits for that work.
pub trait Queue: Send {
    fn write(&mut self, buffer: &Buffer, offset: u64, bytes: &[u8]) -> Result<()>;
    /// Copies all of `from` to the start of `to`.
    fn copy(&mut self, from: &Buffer, to: &Buffer) -> Result<()>;
    fn run(&mut self, commands: Vec<Command<Handle>>) -> Result<()>;
    /// Prepares commands to be replayed often.
    fn record(&mut self, commands: Vec<Command<Handle>>) -> Result<Handle>;
    fn replay(&mut self, recording: &Handle) -> Result<()>;
    /// Starts reading a buffer's first bytes, and makes sure that all earlier work starts.
    fn start_read(&mut self, buffer: &Buffer, bytes: usize) -> Result<()>;
    /// Waits for the oldest read, and shows its words to `look` where they arrived.
    fn lend_read(&mut self, look: &mut dyn FnMut(&[u32])) -> Result<()>;
    fn finish_read(&mut self) -> Result<Vec<u32>> {
        let mut copy = Vec::new();
        self.lend_read(&mut |words| copy.extend_from_slice(words)).map(|()| copy)
    }
    /// Abandons the newest read.
    fn forget_read(&mut self);
    fn drain(&mut self) -> Result<()>;
}

/// The properties that CubeCL's front end consults while it expands a kernel.
pub fn properties(plane: u32) -> DeviceProperties {
    let hardware = HardwareProperties {
        load_width: 128,
        vector_register_count: None,
        plane_size_min: plane,
        plane_size_max: plane,
        max_bindings: 16,
        max_shared_memory_size: 1 << 18,
        max_cube_count: (65535, 65535, 65535),
        max_units_per_cube: 1024,
        max_cube_dim: (1024, 1024, 64),
        num_streaming_multiprocessors: None,
        num_tensor_cores: None,
        min_tensor_cores_dim: None,
        num_cpu_cores: None,
        last_level_cache_size: None,
        max_vector_size: 4,
        cube_mma_reserved_shared_memory: 0,
    };
    let identity = DeviceIdentity { name: String::new(), fingerprint: String::new(), physical: None };
    let (memory, timing) = (MemoryDeviceProperties::new(1 << 32, 256), cubecl::profile::TimingMethod::System);
    let mut properties = DeviceProperties::new(Default::default(), memory, hardware, timing, identity);
    properties.features.plane.insert(cubecl::ir::features::Plane::Ops);
    properties
}

/// A compiled kernel: its entry point, one number that its launcher needs, and its code.
pub struct Code<'a> {
    pub entry: &'a str,
    pub number: u32,
    pub body: &'a [u8],
}

impl<'a> Code<'a> {
    pub fn to_bytes(&self) -> Vec<u8> {
        [&self.number.to_le_bytes(), self.entry.as_bytes(), &[0], self.body].concat()
    }

    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let parsed = bytes.split_first_chunk().and_then(|(number, rest)| {
            let entry = std::ffi::CStr::from_bytes_until_nul(rest).ok()?.to_str().ok()?;
            Some(Self { entry, number: u32::from_le_bytes(*number), body: &rest[entry.len() + 1..] })
        });
        parsed.ok_or_else(|| "a compiled kernel is malformed".into())
    }
}

/// The first line of an error, since causes are shown on one.
pub fn brief(error: impl ToString) -> String {
    error.to_string().split_whitespace().collect::<Vec<_>>().join(" ").chars().take(400).collect()
}
