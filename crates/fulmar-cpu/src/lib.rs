//! Fulmar's CPU back end: SIMD kernels, chosen at run time, and their thread pool.

// Kernels index register tiles by constants, which is what lets the compiler keep them in registers.
#![allow(clippy::needless_range_loop)]

mod attention;
mod cache;
mod delta;
mod draft;
mod executor;
mod experts;
mod host;
mod input;
mod isa;
mod linear;
mod memory;
mod model;
mod pool;
mod rows;
mod sampling;
mod simd;
mod tile;
mod weights;

pub use isa::Isa;

use executor::Run;
use fulmar_core::{
    Device, DeviceError, DeviceInfo, Executor, LoadOptions, Plan, Progress,
    attention::{AttentionError, Inputs},
    probe::Versions,
};
use isa::with_simd;
use memory::{Disjoint, Memory};
use pool::Pool;
use simd::{LINE, Simd};
use std::{hint::black_box, sync::Arc, time::Instant};

/// Names the kernels that [`Cpu::new`] uses in place of the fastest, as [`Isa`] prints them.
const ISA_VARIABLE: &str = "FULMAR_CPU_KERNELS";
/// Above any real processor's count.
const MAX_THREADS: usize = 1024;

/// The host's processor. Models loaded on one `Cpu` share its threads.
pub struct Cpu {
    /// An unusable choice is reported when the device is used.
    isa: Result<Isa, String>,
    /// Whether those kernels were asked for, and so run every model.
    named: bool,
    threads: usize,
    name: String,
    pool: Arc<Pool>,
}

impl Cpu {
    /// Uses the fastest kernels, or those that `FULMAR_CPU_KERNELS` names. Without a count of threads
    /// there is one per physical core; there are at least 1 and at most 1,024.
    pub fn new(threads: Option<usize>) -> Self {
        let name = std::env::var_os(ISA_VARIABLE).filter(|name| !name.is_empty());
        let isa = match &name {
            Some(name) => name.to_string_lossy().parse().map_err(|error| format!("{ISA_VARIABLE}: {error}")),
            None => Ok(Isa::available().next().unwrap_or(Isa::Portable)),
        };
        let threads = threads.unwrap_or_else(host::cores).clamp(1, MAX_THREADS);
        Self {
            isa,
            named: name.is_some(),
            threads,
            name: host::processor_name(),
            pool: Arc::new(Pool::new(threads)),
        }
    }

    /// Uses the given kernels instead. If the processor lacks them, the device refuses all work.
    pub fn with_isa(self, isa: Isa) -> Self {
        Self { isa: isa.to_string().parse(), named: true, ..self }
    }

    fn isa(&self) -> Result<Isa, DeviceError> {
        self.isa.clone().map_err(DeviceError::Unusable)
    }
}

/// Evaluates `body` with an instruction set that was detected.
macro_rules! dispatch {
    ($isa:expr, |$s:ident| $body:expr) => {
        with_simd!($isa, |$s| $body).expect("it was detected")
    };
}

impl Device for Cpu {
    fn info(&self) -> DeviceInfo {
        let isa = self.isa.as_ref().map_or("no kernels".into(), Isa::to_string);
        let kernels = format!("{isa}, {} thread{}", self.threads, if self.threads == 1 { "" } else { "s" });
        DeviceInfo { backend: "cpu", name: self.name.clone(), kernels, software: false }
    }

    fn load(
        &self,
        plan: &Plan,
        options: &LoadOptions,
        progress: Progress,
    ) -> Result<Box<dyn Executor>, DeviceError> {
        let host = (self.pool.clone(), self.info());
        let isa = if self.named { self.isa()? } else { self.isa()?.for_plan(plan) };
        dispatch!(isa, |s| Run::load(s, host, plan, options, progress)
            .and_then(|run| run.with_choices(plan, &options.choices))
            .map(|run| Box::new(run) as Box<dyn Executor>))
    }

    fn versions(&self) -> Option<Versions> {
        Some(Versions { driver: std::env::consts::OS.into(), kernels: env!("CARGO_PKG_VERSION").into() })
    }

    fn bandwidth(&self) -> Result<f64, DeviceError> {
        dispatch!(self.isa()?, |s| bandwidth(s, &self.pool, self.threads))
    }

    fn attention(&self, inputs: &Inputs) -> Result<Vec<f32>, AttentionError> {
        inputs.validate()?;
        Ok(dispatch!(self.isa()?, |s| attention::dense::attention(s, &self.pool, inputs)))
    }
}

/// The best of a few passes over more memory than these threads' caches hold.
fn bandwidth<S: Simd>(s: S, pool: &Pool, threads: usize) -> Result<f64, DeviceError> {
    const PIECE: usize = 1 << 20;
    let pieces =
        (64 * threads).clamp(256, 2048).min((host::free_memory() / 4 / PIECE as u64).max(1) as usize);
    let mut memory = Memory::new(pieces * PIECE)?;
    let shared = Disjoint::new(&mut memory);
    // SAFETY: each task has its own piece.
    pool.run(pieces, &|piece, _| unsafe { shared.part(piece * PIECE, PIECE) }.fill(1));
    let pass = |_| {
        let start = Instant::now();
        pool.run(pieces, &|piece, _| {
            s.enter(
                #[inline(always)]
                || {
                    let mut all = s.zero();
                    let (piece, len) = (&memory[piece * PIECE..][..PIECE], PIECE / S::STREAMS);
                    for at in (0..len).step_by(LINE) {
                        for stream in 0..S::STREAMS {
                            let line = &piece[stream * len + at..][..LINE];
                            weights::fetch_ahead::<S>(line.as_ptr());
                            all = s.or(all, s.load(bytemuck::cast_slice(line)));
                        }
                    }
                    black_box(s.sum(all));
                },
            );
        });
        memory.len() as f64 / start.elapsed().as_secs_f64()
    };
    Ok((0..8).map(pass).fold(0.0, f64::max))
}
