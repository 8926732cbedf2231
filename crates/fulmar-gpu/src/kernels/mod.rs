//! Every GPU kernel, written once in CubeCL.
//!
//! A kernel takes buffers and one compile-time configuration. Whatever changes between steps is read
//! from the [`meta`] buffer, so recorded launches replay unchanged.
//!
//! Shared conventions:
//! - A *warp* is 32 consecutive units. Only PTX variants need it to be a hardware plane; the others
//!   need planes of at least 8 units.
//! - A *run* is 8 consecutive elements, which as bf16 fill one [`Quad`].
//! - Matrix inputs are *staged*: bf16 rows padded with zeros to a multiple of [`CHUNK`], with the
//!   runs of each chunk in [`slot`](primitives::slot) order, or for `wgmma` in
//!   [regrouped](primitives::regrouped_slot) order.
//! - Sums use explicit `fma` in a fixed order, so that variants for different row counts agree
//!   bit for bit.

// CubeCL's macro understands neither iterators, nor `div_ceil` and `is_multiple_of` on run-time
// values, and it takes each buffer as an argument of its own.
#![allow(clippy::needless_range_loop, clippy::manual_div_ceil, clippy::manual_is_multiple_of)]
#![allow(clippy::too_many_arguments, clippy::collapsible_if, clippy::collapsible_else_if)]

pub mod attention;
pub mod bulk;
pub mod cluster;
pub mod combine;
pub mod delta;
pub mod draft;
pub mod experts;
pub mod gemm;
pub mod join;
pub mod meta;
pub mod multiply;
pub mod pairs;
pub mod primitives;
pub mod project;
pub mod route;
pub mod sample;
pub mod sort;
mod steering;
pub mod stream;
pub mod task;
pub mod touch;
pub mod warpgroup;
pub mod weights;

use cubecl::{
    ir::{DeviceProperties, TargetProperties},
    prelude::*,
};
use std::{
    any::TypeId,
    fmt::Debug,
    hash::{Hash, Hasher},
    sync::Arc,
};

/// Input columns that a warp multiplies at a time.
pub const CHUNK: usize = 128;
/// Output features that a warp multiplies at a time.
pub const TILE: usize = 16;
/// Units in a workgroup, unless the kernel says otherwise.
pub const UNITS: usize = 256;

pub type Quad = Vector<u32, Const<4>>;
pub type Float4 = Vector<f32, Const<4>>;

/// The instructions that kernels may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Isa {
    /// Inline PTX for compute capability 8.0: bf16 arithmetic and `mma`.
    pub ptx: bool,
    /// Dependent launch: a kernel starts before its predecessor has finished.
    pub overlap: bool,
    /// The language has an `f16` type.
    pub half: bool,
}

impl Isa {
    /// Neighbouring units that are sure to share a plane.
    pub fn lanes(self) -> usize {
        if self.ptx { 32 } else { 8 }
    }
}

/// An `f32` that can be part of a configuration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Real(u32);

impl Real {
    pub fn new(value: f32) -> Self {
        Self(value.to_bits())
    }

    pub fn get(self) -> f32 {
        f32::from_bits(self.0)
    }
}

/// A configuration's type, and all that its `Hash` writes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key(TypeId, Vec<u8>);

impl Key {
    pub fn of<T: Hash + 'static>(config: &T) -> Self {
        let mut key = Self(TypeId::of::<T>(), Vec::with_capacity(512));
        config.hash(&mut key);
        key
    }
}

impl Hasher for Key {
    fn write(&mut self, bytes: &[u8]) {
        self.1.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        unreachable!("a key is compared whole")
    }
}

/// A kernel's configuration. Its `Debug` text identifies the compiled code.
pub trait Kernel: Debug + Send + Sync {
    /// Identifies it within this process, much faster than its text.
    fn key(&self) -> Key;
    fn units(&self) -> usize;
    /// Workgroups that should fit on a multiprocessor at once, even if that spills registers.
    fn resident(&self) -> Option<usize> {
        None
    }
    /// Consecutive workgroups that run together and see each other's shared memory. Only Hopper has more than one.
    fn cluster(&self) -> usize {
        1
    }
    fn buffers(&self) -> usize;
    fn define(&self, properties: &Arc<DeviceProperties>) -> KernelDefinition;
}

/// Ties a configuration type to the kernel that takes it as its last argument.
macro_rules! kernel {
    ($config:ty => $module:ident::$name:ident($($buffer:ident),*), |$this:pat_param| $units:expr $(, $resident:expr $(, $cluster:expr)?)?) => {
        impl $crate::kernels::Kernel for $config {
            fn key(&self) -> $crate::kernels::Key {
                $crate::kernels::Key::of(self)
            }

            fn units(&self) -> usize {
                #[allow(unused_variables)] // Only a later expression may need it.
                let $this = self;
                $units
            }

            $(fn resident(&self) -> Option<usize> {
                let $this = self;
                $resident
            }

            $(fn cluster(&self) -> usize {
                let $this = self;
                $cluster
            })?)?

            fn buffers(&self) -> usize {
                [$(stringify!($buffer)),*].len()
            }

            fn define(&self, properties: &std::sync::Arc<cubecl::ir::DeviceProperties>) -> KernelDefinition {
                let (settings, target) = $crate::kernels::settings(self.units());
                $(let $buffer = BufferCompilationArg { inplace: None };)*
                $module::$name::new(settings, properties.clone(), target, $($buffer,)* *self).define()
            }
        }
    };
}
pub(crate) use kernel;

fn settings(units: usize) -> (KernelSettings, Arc<TargetProperties>) {
    let shape = CubeDim::new_1d(units as u32).into();
    (KernelSettings::new(shape, ExecutionMode::Unchecked, AddressType::U32), Arc::default())
}
