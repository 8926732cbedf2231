//! Chooses and opens a device.

use crate::DeviceChoice;
use fulmar_bench::tune::Store;
use fulmar_core::{Device, DeviceError};
use fulmar_cpu::Cpu;
use gpu::{best, named};
use std::path::PathBuf;

/// Opens a device. A named one that is unusable is an error, never a move to another. `notes` gains
/// anything that the user should know, such as why a GPU was passed over.
pub fn open_device(
    choice: DeviceChoice,
    threads: Option<usize>,
    notes: &mut Vec<String>,
) -> Result<Box<dyn Device>, DeviceError> {
    let cpu = || Box::new(Cpu::new(threads)) as Box<dyn Device>;
    match choice {
        DeviceChoice::Auto => Ok(best(notes).unwrap_or_else(cpu)),
        DeviceChoice::Cpu => Ok(cpu()),
        gpu => named(gpu),
    }
}

/// Where `fulmar tune` keeps what it finds for a device.
#[doc(hidden)]
pub fn tuning_store(device: &dyn Device) -> Option<Store> {
    let named = std::env::var_os("FULMAR_CACHE").map(PathBuf::from);
    Store::new(&named.or_else(|| Some(dirs::cache_dir()?.join("fulmar")))?.join("tuning"), device)
}

#[cfg(feature = "gpu")]
mod gpu {
    use super::{Device, DeviceChoice, DeviceError};
    use fulmar_gpu::Backend;

    pub fn best(notes: &mut Vec<String>) -> Option<Box<dyn Device>> {
        Some(Box::new(fulmar_gpu::best(notes)?))
    }

    pub fn named(choice: DeviceChoice) -> Result<Box<dyn Device>, DeviceError> {
        let backend = match choice {
            DeviceChoice::Cuda => Backend::Cuda,
            DeviceChoice::Metal => Backend::Metal,
            _ => Backend::Vulkan,
        };
        Ok(Box::new(fulmar_gpu::open(backend)?))
    }
}

#[cfg(not(feature = "gpu"))]
mod gpu {
    use super::{Device, DeviceChoice, DeviceError};

    pub fn best(_: &mut Vec<String>) -> Option<Box<dyn Device>> {
        None
    }

    pub fn named(_: DeviceChoice) -> Result<Box<dyn Device>, DeviceError> {
        let message = "this build has no GPU support; pass `--device cpu`, or build with the `gpu` feature";
        Err(DeviceError::Unusable(message.into()))
    }
}
