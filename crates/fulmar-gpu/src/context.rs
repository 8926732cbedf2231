//! A launcher with its compiled kernels, and the memory that one user of it holds.

use crate::{
    kernels::{Kernel, Key},
    launch::{Buffer, Command, Handle, Launcher, Queue, Result, Target},
    store::Store,
};
use fulmar_core::{DeviceError, probe::Choices};
use rayon::prelude::*;
use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

/// Work whose kernels are not compiled yet.
pub type Work = Command<Box<dyn Kernel>>;

pub fn launch(kernel: impl Kernel + 'static, grid: [usize; 3], buffers: &[&Buffer]) -> Work {
    debug_assert_eq!(kernel.buffers(), buffers.len());
    Command::Launch {
        kernel: Box::new(kernel),
        grid,
        buffers: buffers.iter().map(|&buffer| buffer.clone()).collect(),
    }
}

#[derive(Clone)]
pub struct Context {
    pub launcher: Arc<dyn Launcher>,
    target: Target,
    pub store: Store,
    kernels: Arc<Mutex<HashMap<Key, Handle>>>,
}

impl Context {
    pub fn new(launcher: impl Launcher + 'static) -> Self {
        let target = launcher.target().clone();
        let store = Store::new(&format!("{:?} {}", target.info, target.driver));
        Self { launcher: Arc::new(launcher), target, store, kernels: Arc::default() }
    }

    /// The same device and compiled kernels.
    pub fn with_choices(&self, choices: &Choices) -> Arc<Self> {
        self.with_target(Target { choices: choices.clone(), ..self.target.clone() })
    }

    pub fn with_target(&self, target: Target) -> Arc<Self> {
        Arc::new(Self { target, ..self.clone() })
    }

    pub fn target(&self) -> &Target {
        &self.target
    }

    pub fn failed(&self, cause: String) -> DeviceError {
        DeviceError::Failed { device: self.target().info.to_string(), cause }
    }

    /// Replaces configurations by compiled kernels, compiling the new ones in parallel.
    pub fn compile(&self, work: Vec<Work>) -> Result<Vec<Command<Handle>>> {
        let key =
            |work: &Work| if let Command::Launch { kernel, .. } = work { Some(kernel.key()) } else { None };
        let (keys, mut missing, known): (Vec<_>, _, _) =
            (work.iter().map(key).collect(), HashMap::new(), self.known());
        for (key, work) in keys.iter().zip(&work) {
            if let (Some(key), Command::Launch { kernel, .. }) = (key, work)
                && !known.contains_key(key)
            {
                missing.insert(key, &**kernel);
            }
        }
        drop(known);
        if !missing.is_empty() {
            let build = |(key, kernel): (&Key, &dyn Kernel)| Ok((key.clone(), self.build(kernel, true)?));
            let built = missing.into_par_iter().map(build).collect::<Result<Vec<_>>>()?;
            self.known().extend(built);
        }
        let known = self.known();
        let ready = keys.iter().zip(work).map(|(key, work)| match work {
            Command::Launch { grid, buffers, .. } => Command::Launch {
                kernel: known[key.as_ref().expect("a launch has one")].clone(),
                grid,
                buffers,
            },
            Command::Cublas(product) => Command::Cublas(product),
            Command::Break => Command::Break,
        });
        Ok(ready.collect())
    }

    fn known(&self) -> MutexGuard<'_, HashMap<Key, Handle>> {
        self.kernels.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn knows(&self, kernel: &dyn Kernel) -> bool {
        self.known().contains_key(&kernel.key())
    }

    /// Compiles a kernel for this process alone, since most of a tuner's are never used again.
    pub fn try_out(&self, kernel: &dyn Kernel) -> Result<()> {
        let built = self.build(kernel, false)?;
        self.known().insert(kernel.key(), built);
        Ok(())
    }

    fn build(&self, kernel: &dyn Kernel, keep: bool) -> Result<Handle> {
        let name = &format!("{kernel:?}");
        if let Some(code) = self.store.get(name) {
            return self.launcher.load(kernel, &code);
        }
        let code = self.launcher.translate(kernel)?;
        let loaded = self.launcher.load(kernel, &code)?;
        if keep {
            self.store.put(name, &code);
        }
        Ok(loaded)
    }
}

/// A queue, and the count of the memory allocated for it.
pub struct Arena {
    pub queue: Box<dyn Queue>,
    pub context: Arc<Context>,
    pub held: u64,
    /// Fill scratch memory with NaN.
    pub poison: bool,
}

impl Arena {
    pub fn new(context: &Arc<Context>, poison: bool) -> Result<Self> {
        Ok(Self { queue: context.launcher.queue()?, context: context.clone(), held: 0, poison })
    }

    pub fn allocate(&mut self, bytes: usize, constant: bool) -> Result<Buffer> {
        let (bytes, limit) = (bytes.max(1).next_multiple_of(256) as u64, self.context.target().buffer_bytes);
        if bytes > limit {
            return Err(format!("a buffer of {bytes} bytes is over its limit of {limit}"));
        }
        let handle = self.context.launcher.allocate(bytes, constant)?;
        self.held += bytes;
        Ok(Buffer { handle, bytes, constant })
    }

    /// Memory that kernels write before they read it.
    pub fn scratch(&mut self, bytes: usize) -> Result<Buffer> {
        let buffer = self.allocate(bytes, false)?;
        if self.poison {
            self.fill(&buffer, 0xff)?;
        }
        Ok(buffer)
    }

    pub fn zeroed(&mut self, bytes: usize) -> Result<Buffer> {
        let buffer = self.allocate(bytes, false)?;
        self.fill(&buffer, 0).map(|()| buffer)
    }

    pub fn fill(&mut self, buffer: &Buffer, byte: u8) -> Result<()> {
        let piece = vec![byte; buffer.bytes.min(SLAB as u64) as usize];
        let mut starts = (0..buffer.bytes).step_by(SLAB);
        starts.try_for_each(|at| {
            self.queue.write(buffer, at, &piece[..piece.len().min((buffer.bytes - at) as usize)])
        })
    }

    pub fn write<T: bytemuck::Pod>(&mut self, buffer: &Buffer, values: &[T]) -> Result<()> {
        let pieces = bytemuck::cast_slice::<T, u8>(values).chunks(SLAB);
        (0..).step_by(SLAB).zip(pieces).try_for_each(|(at, piece)| self.queue.write(buffer, at, piece))
    }

    pub fn constant<T: bytemuck::Pod>(&mut self, values: &[T]) -> Result<Buffer> {
        let buffer = self.allocate(size_of_val(values), true)?;
        self.write(&buffer, values).map(|()| buffer)
    }

    pub fn read(&mut self, buffer: &Buffer) -> Result<Vec<u32>> {
        self.queue.start_read(buffer, buffer.bytes as usize)?;
        self.queue.finish_read()
    }

    pub fn run(&mut self, work: Vec<Work>) -> Result<()> {
        self.queue.run(self.context.compile(work)?)
    }
}

/// Bytes per transfer, which bounds the host memory that loading needs.
pub const SLAB: usize = 16 << 20;
