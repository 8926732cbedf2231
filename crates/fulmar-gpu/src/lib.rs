//! Fulmar's GPU back end: kernels written once in CubeCL, launched through CUDA, Vulkan or Metal.
//!
//! Loading turns a plan into an `outline` of `layers`, whose matrices are packed as `section` describes. For each step,
//! `encode` writes what changes into one buffer, `program` lists the launches, and a `session` records
//! and replays them through a launcher.

mod attend;
mod context;
mod devices;
#[cfg(test)]
mod emission;
mod encode;
mod function;
mod kernels;
mod launch;
mod layers;
mod matrices;
mod mixture;
mod outline;
mod pack;
mod products;
mod program;
mod scratch;
mod section;
mod session;
mod store;
pub mod testing;
mod tiling;
mod timing;

pub use devices::{Backend, best, open};

use context::{Arena, Context};
use fulmar_core::{
    Device, DeviceError, DeviceInfo, Executor, LoadOptions, Plan, Progress,
    attention::{AttentionError, Inputs, Variant},
    probe::Versions,
};
use std::sync::Arc;

/// An open GPU. Clones share its compiled kernels.
#[derive(Clone)]
pub struct Gpu(Arc<Context>);

impl Gpu {
    fn new(launcher: impl launch::Launcher + 'static) -> Self {
        Self(Arc::new(Context::new(launcher)))
    }

    /// Seconds that the fused kernels take for the first batch entry, without transfers and with cold caches.
    pub fn time_attention(&self, inputs: &Inputs) -> Result<f64, AttentionError> {
        inputs.validate()?;
        Ok(timing::attention(&self.0, inputs).map_err(|cause| self.0.failed(cause))?)
    }
}

impl Device for Gpu {
    fn info(&self) -> DeviceInfo {
        self.0.target().info.clone()
    }

    fn load(
        &self,
        plan: &Plan,
        options: &LoadOptions,
        progress: Progress,
    ) -> Result<Box<dyn Executor>, DeviceError> {
        Ok(Box::new(session::Session::load(&self.0.with_choices(&options.choices), plan, options, progress)?))
    }

    fn versions(&self) -> Option<Versions> {
        Some(Versions { driver: self.0.target().driver.clone(), kernels: env!("KERNEL_SOURCES").into() })
    }

    fn bandwidth(&self) -> Result<f64, DeviceError> {
        timing::bandwidth(&self.0).map_err(|cause| self.0.failed(cause))
    }

    fn attention(&self, inputs: &Inputs) -> Result<Vec<f32>, AttentionError> {
        inputs.validate()?;
        let run = if inputs.variant == Variant::Fused { function::fused } else { function::plain };
        let result = Arena::new(&self.0, true).and_then(|mut arena| run(&mut arena, inputs));
        Ok(result.map_err(|cause| self.0.failed(cause))?)
    }
}
