//! Emits every kernel that the conformance suite reaches as MSL and as CUDA, on any host, and holds each
//! to its target's limits. Where NVRTC is installed, CUDA is also compiled to machine code.

mod metal;

use crate::{
    Gpu,
    kernels::{Isa, Kernel, gemm::Cooperative},
    launch::{
        self, Buffer, Code, Command, Handle, Launcher, Products, Queue, Result, Target, nvrtc,
        wgpu::{msl, spirv},
    },
};
use cubecl::{
    WgpuCompilationOptions,
    ir::{ElemType, FloatKind, features::MmaConfig},
};
use fulmar_core::{
    Capacity, Device, DeviceError, DeviceInfo, Executor, LoadOptions, Picked, Plan, Progress, Step,
    attention::{AttentionError, Inputs},
    check,
    reference::Reference,
};
use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

/// Metal's argument table has 31 buffers, of which wgpu keeps 2, and WebGPU adapters commonly have 16.
const BUFFERS: usize = 16;

const SPIRV: &str = "SPIR-V";

/// Whether something holds, and how that completes "it must".
type Rule = (bool, &'static str);

fn obey(rules: &[Rule]) -> Result<()> {
    rules.iter().find(|rule| !rule.0).map_or(Ok(()), |(_, rule)| Err(format!("must {rule}")))
}

/// A launcher that translates kernels and runs nothing.
struct Emitter {
    target: Target,
    /// [`SPIRV`], or CUDA's; otherwise MSL.
    architecture: Option<&'static str>,
    loaded: Arc<AtomicUsize>,
}

impl Launcher for Emitter {
    fn target(&self) -> &Target {
        &self.target
    }

    fn free_memory(&self) -> Result<u64> {
        Ok(1 << 40)
    }

    fn allocate(&self, _: u64, _: bool) -> Result<Handle> {
        Ok(Handle::new(()))
    }

    fn translate(&self, kernel: &dyn Kernel) -> Result<Vec<u8>> {
        match self.architecture {
            Some(SPIRV) => {
                let (mut properties, mut options) =
                    (launch::properties(32), WgpuCompilationOptions::default());
                cubecl_cpp::register_supported_types(&mut properties);
                let (half, float) = (ElemType::Float(FloatKind::F16), ElemType::Float(FloatKind::F32));
                properties.features.matmul.cmma.insert(MmaConfig {
                    a_type: half,
                    b_type: half,
                    cd_type: float,
                    m: 16,
                    n: 16,
                    k: 16,
                });
                (options.vulkan.max_spirv_version, options.vulkan.push_constant_size) = ((1, 6), 256);
                options.vulkan.max_vector_size = 4;
                spirv(kernel, &Arc::new(properties), &options, self.target.shared_bytes)
            }
            Some(architecture) if nvrtc::version().is_some() => nvrtc::translate(kernel, architecture),
            Some(_) => {
                let (entry, shared, source) = nvrtc::source(kernel)?;
                Ok(Code { entry: &entry, number: shared as u32, body: source.as_bytes() }.to_bytes())
            }
            None => {
                let mut properties = launch::properties(32);
                cubecl_cpp::register_supported_types(&mut properties);
                let combinations = cubecl_cpp::metal::supported_cmma_combinations_metal(
                    &cubecl_cpp::metal::arch::MetalArchitecture::Metal3,
                );
                cubecl_cpp::shared::register_wmma_features(combinations, &mut properties);
                msl(kernel, &Arc::new(properties))
            }
        }
    }

    fn load(&self, kernel: &dyn Kernel, code: &[u8]) -> Result<Handle> {
        let code = Code::parse(code)?;
        let named = code.body.windows(code.entry.len()).any(|text| text == code.entry.as_bytes());
        let mut rules = vec![
            (named, "define its entry point"),
            (code.number as usize <= self.target.shared_bytes, "fit in shared memory"),
            (kernel.units() <= self.target.units, "fit in a workgroup"),
            (kernel.buffers() < BUFFERS, "leave a binding for the buffers' lengths"),
        ];
        if self.architecture.is_none() {
            rules.extend(metal::rules(&String::from_utf8_lossy(code.body), kernel.units(), kernel.buffers()));
        }
        obey(&rules).map_err(|broken| format!("{kernel:?}, with {} shared bytes, {broken}", code.number))?;
        self.loaded.fetch_add(1, Ordering::Relaxed);
        Ok(Handle::new(()))
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        // wgpu's limit, and CUDA's.
        let grid = [if self.architecture.is_none() { 0xffff } else { (1 << 31) - 1 }, 0xffff, 0xffff];
        Ok(Box::new(Idle { grid, read: 0 }))
    }
}

/// Checks work, and does none.
struct Idle {
    /// The most workgroups along each axis.
    grid: [usize; 3],
    /// The length of the last read.
    read: usize,
}

impl Queue for Idle {
    fn write(&mut self, buffer: &Buffer, offset: u64, bytes: &[u8]) -> Result<()> {
        transfer(buffer, offset, bytes.len() as u64)
    }

    fn copy(&mut self, from: &Buffer, to: &Buffer) -> Result<()> {
        transfer(to, 0, from.bytes)
    }

    fn run(&mut self, commands: Vec<Command<Handle>>) -> Result<()> {
        for command in commands {
            if let Command::Launch { grid, .. } = command
                && grid.iter().zip(&self.grid).any(|(side, most)| side > most)
            {
                return Err(format!("a grid of {grid:?} is over the limit of {:?}", self.grid));
            }
        }
        Ok(())
    }

    fn record(&mut self, commands: Vec<Command<Handle>>) -> Result<Handle> {
        self.run(commands).map(Handle::new)
    }

    fn replay(&mut self, _: &Handle) -> Result<()> {
        Ok(())
    }

    fn start_read(&mut self, buffer: &Buffer, bytes: usize) -> Result<()> {
        self.read = bytes;
        transfer(buffer, 0, bytes as u64)
    }

    fn lend_read(&mut self, look: &mut dyn FnMut(&[u32])) -> Result<()> {
        look(&vec![0; self.read / 4]);
        Ok(())
    }

    fn forget_read(&mut self) {}

    fn drain(&mut self) -> Result<()> {
        Ok(())
    }
}

/// Metal copies whole words only.
fn transfer(buffer: &Buffer, offset: u64, bytes: u64) -> Result<()> {
    let rules = [
        (offset + bytes <= buffer.bytes, "stay in its buffer"),
        ((offset | bytes).is_multiple_of(4), "be of whole words"),
    ];
    obey(&rules).map_err(|broken| format!("a transfer of {bytes} bytes at {offset} {broken}"))
}

/// Sends every step to an [`Emitter`], and takes the answers from the reference so that cases run on.
struct Shadowed<T>(T, T);

impl Device for Shadowed<Box<dyn Device>> {
    fn info(&self) -> DeviceInfo {
        self.0.info()
    }

    fn load(
        &self,
        plan: &Plan,
        options: &LoadOptions,
        progress: Progress,
    ) -> std::result::Result<Box<dyn Executor>, DeviceError> {
        Ok(Box::new(Shadowed(self.0.load(plan, options, progress)?, self.1.load(plan, options, progress)?)))
    }

    fn bandwidth(&self) -> std::result::Result<f64, DeviceError> {
        self.0.bandwidth()
    }

    fn attention(&self, inputs: &Inputs) -> std::result::Result<Vec<f32>, AttentionError> {
        self.0.attention(inputs).and_then(|_| self.1.attention(inputs))
    }
}

impl Executor for Shadowed<Box<dyn Executor>> {
    fn capacity(&self) -> Capacity {
        self.0.capacity()
    }

    fn submit(&mut self, step: &Step) -> std::result::Result<(), DeviceError> {
        self.0.submit(step).and_then(|()| self.1.submit(step))
    }

    fn collect(&mut self) -> std::result::Result<Vec<Picked>, DeviceError> {
        self.1.collect()
    }

    fn peak_memory(&self) -> u64 {
        self.0.peak_memory()
    }
}

fn emit(
    architecture: Option<&'static str>,
    isa: Isa,
    products: Products,
    (shared_bytes, units): (usize, usize),
    cases: fn(&DeviceInfo) -> Vec<check::Case>,
) {
    let info = DeviceInfo {
        backend: "emitter",
        name: architecture.unwrap_or("MSL").into(),
        kernels: format!("{products:?}"),
        software: true,
    };
    let (hopper, driver) = (architecture == Some("sm_90a"), format!("{:?}", nvrtc::version()));
    let target = Target {
        info,
        driver,
        isa,
        hopper,
        products,
        plane: 32,
        processors: if architecture == Some(SPIRV) { 128 } else { 32 },
        units,
        shared_bytes,
        buffer_bytes: 1 << 31,
        choices: Default::default(),
    };
    let loaded = Arc::new(AtomicUsize::new(0));
    let gpu = Gpu::new(Emitter { target, architecture, loaded: loaded.clone() });
    let device = Shadowed::<Box<dyn Device>>(Box::new(gpu), Box::new(Reference));
    device.bandwidth().unwrap();
    assert_eq!(check::failures(&device, cases(&device.info())), Vec::<String>::new());
    assert!(loaded.load(Ordering::Relaxed) > 10);
}

#[test]
fn every_kernel_emits_as_msl() {
    let products = Products::Cooperative(Cooperative { size: 8, plane: 32 });
    emit(
        None,
        Isa { half: true, ..Isa::default() },
        products,
        (metal::THREADGROUP_BYTES, 1024),
        crate::testing::cases,
    );
}

#[test]
fn every_kernel_emits_as_cuda() {
    emit(
        Some("sm_90a"),
        Isa { ptx: true, overlap: true, half: false },
        Products::Cublas,
        (227 << 10, 1024),
        crate::testing::cases,
    );
}

/// Software drivers do not run these kernels.
#[test]
fn cooperative_kernels_fit_desktop_cards() {
    for (plane, limits) in [(32, (48 << 10, 1024)), (64, (32 << 10, 256))] {
        let products = Products::Cooperative(Cooperative { size: 16, plane });
        emit(Some(SPIRV), Isa { half: true, ..Isa::default() }, products, limits, |info| {
            let few = ["attention/long", "attention/heads-2:1x256", "experts/plain"];
            let wanted =
                |case: &check::Case| few.contains(&case.name.as_str()) || !crate::testing::is_sampled(info);
            check::all().into_iter().filter(wanted).collect()
        });
    }
}

#[test]
fn older_cuda_devices_have_kernels() {
    emit(Some("sm_86"), Isa { ptx: true, ..Isa::default() }, Products::Narrow, (99 << 10, 1024), |_| {
        let more = ["experts/rows-q4_k", "attention/mixed-heads"];
        let more = check::all().into_iter().filter(|case| more.contains(&case.name.as_str()));
        check::quick().into_iter().chain(more).collect()
    });
    emit(Some("sm_75"), Isa::default(), Products::Narrow, (64 << 10, 1024), |_| check::quick());
}
