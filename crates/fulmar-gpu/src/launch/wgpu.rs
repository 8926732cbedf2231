//! The launcher for Vulkan and Metal: opens a device through wgpu and compiles kernels for it.

use super::{
    Code, Handle, Launcher, Products, Queue, Result, Target, brief, native, spirv, wgpu_queue::Encoder,
};
use crate::kernels::{Isa, Kernel, gemm::Cooperative};
use cubecl::{
    Compiler, WgpuCompilationOptions,
    future::block_on,
    ir::{DeviceProperties, ElemType, FloatKind},
    wgpu::{WgslCompiler, wgpu},
};
use cubecl_cpp::{shared::CppCompiler, target::Metal};
use fulmar_core::DeviceInfo;
use std::{
    borrow::Cow,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Language {
    Spirv,
    Msl,
    /// Runs on any adapter, through wgpu's own translator, without matrix units.
    Wgsl,
}

pub struct Wgpu {
    adapter: wgpu::Adapter,
    shared: Arc<Shared>,
    properties: Arc<DeviceProperties>,
    options: WgpuCompilationOptions,
    target: Target,
}

/// What queues need of the device.
pub(super) struct Shared {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub language: Language,
    /// Stands in for the buffer lengths that CubeCL passes last, which no kernel reads.
    pub lengths: wgpu::Buffer,
    /// wgpu reports errors to a callback; this holds the first until someone asks.
    failure: Arc<Mutex<Option<String>>>,
}

impl Shared {
    pub fn check(&self) -> Result<()> {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner).take().map_or(Ok(()), Err)
    }
}

pub(super) struct Memory {
    pub buffer: wgpu::Buffer,
    /// For SPIR-V.
    pub address: u64,
}

/// Bytes in all of this process's buffers, for drivers that tell only how much memory there is in all.
static ALLOCATED: AtomicU64 = AtomicU64::new(0);

impl Drop for Memory {
    fn drop(&mut self) {
        ALLOCATED.fetch_sub(self.buffer.size(), Ordering::Relaxed);
    }
}

/// The adapters of a back end, likely fastest first.
pub fn adapters(backends: wgpu::Backends) -> Vec<wgpu::Adapter> {
    let flags = wgpu::InstanceFlags::empty().with_env();
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends,
        flags,
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let mut adapters = block_on(instance.enumerate_adapters(backends));
    adapters.sort_by_key(|adapter| match adapter.get_info().device_type {
        wgpu::DeviceType::DiscreteGpu => 0,
        wgpu::DeviceType::IntegratedGpu => 1,
        wgpu::DeviceType::VirtualGpu | wgpu::DeviceType::Other => 2,
        wgpu::DeviceType::Cpu => 3,
    });
    adapters
}

impl Wgpu {
    /// Opens an adapter with its native language if `native` and it can, else with WGSL.
    pub fn open(adapter: &wgpu::Adapter, native: bool) -> Result<Self> {
        let (info, limits) = (adapter.get_info(), adapter.limits());
        let apple = info.name.starts_with("Apple");
        let (narrowest, widest) =
            if apple { (32, 32) } else { (info.subgroup_min_size, info.subgroup_max_size) };
        if !adapter.features().contains(wgpu::Features::SUBGROUP)
            || widest < 8
            || limits.max_compute_workgroup_storage_size < 32 << 10
        {
            return Err(format!(
                "{} lacks subgroups or 32 KB of shared memory; update its driver, or choose another `--device`",
                info.name
            ));
        }
        let (mut properties, mut options) = (super::properties(widest), WgpuCompilationOptions::default());
        let (language, (device, queue)) =
            match native::device(adapter, &mut properties, &mut options).filter(|_| native) {
                Some(found) => found,
                None => {
                    let memory = properties.memory.clone();
                    (properties, options) = (super::properties(widest), WgpuCompilationOptions::default());
                    properties.memory = memory;
                    let descriptor = wgpu::DeviceDescriptor {
                        required_features: wgpu::Features::SUBGROUP,
                        required_limits: limits.clone(),
                        memory_hints: wgpu::MemoryHints::MemoryUsage,
                        ..Default::default()
                    };
                    (Language::Wgsl, block_on(adapter.request_device(&descriptor)).map_err(brief)?)
                }
            };
        let (f16, f32) = (ElemType::Float(FloatKind::F16), ElemType::Float(FloatKind::F32));
        let square = |&size: &u32| {
            let mut shapes = properties.features.matmul.cmma.iter();
            shapes.any(|shape| {
                (shape.a_type, shape.b_type, shape.cd_type) == (f16, f16, f32)
                    && [shape.m, shape.n, shape.k] == [size; 3]
            })
        };
        // Software drivers only imitate matrix units, and take minutes to compile a kernel that uses them.
        let software = info.device_type == wgpu::DeviceType::Cpu;
        let shared_bytes = limits.max_compute_workgroup_storage_size as usize;
        let matrix = [16, 8]
            .into_iter()
            .filter(|size| square(size) && !software)
            .map(|size| Cooperative { size: size as usize, plane: widest as usize })
            .find(|matrix| matrix.shared_bytes(128) <= shared_bytes);
        let kernels = match (language, matrix) {
            (Language::Wgsl, _) => "WGSL",
            (Language::Spirv, None) => "SPIR-V",
            (Language::Spirv, Some(_)) => "SPIR-V, cooperative matrices",
            (Language::Msl, _) => "MSL, simdgroup matrices",
        };
        let backend = if info.backend == wgpu::Backend::Metal { "metal" } else { "vulkan" };
        let target = Target {
            info: DeviceInfo { backend, name: info.name, kernels: kernels.into(), software },
            driver: format!("{} {}", info.driver, info.driver_info),
            isa: Isa { half: language != Language::Wgsl && properties.supports_type(f16), ..Isa::default() },
            hopper: false,
            products: matrix.map_or(Products::Narrow, Products::Cooperative),
            plane: narrowest.max(8) as usize,
            processors: if info.device_type == wgpu::DeviceType::DiscreteGpu { 128 } else { 32 },
            units: limits.max_compute_invocations_per_workgroup as usize,
            shared_bytes,
            // Some drivers compute byte offsets with 32 signed bits.
            buffer_bytes: limits.max_buffer_size.min(limits.max_storage_buffer_binding_size).min(1 << 31),
            choices: Default::default(),
        };

        let failure = Arc::new(Mutex::new(None));
        let sink = failure.clone();
        device.on_uncaptured_error(Arc::new(move |error| {
            sink.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert_with(|| brief(error));
        }));
        let usage = wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::UNIFORM;
        let lengths = device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: 256,
            usage,
            mapped_at_creation: false,
        });
        let shared = Arc::new(Shared { device, queue, language, lengths, failure });
        Ok(Self { adapter: adapter.clone(), shared, properties: Arc::new(properties), options, target })
    }

    fn module(&self, code: &Code, units: usize) -> Result<wgpu::ShaderModule> {
        let Shared { device, language, .. } = &*self.shared;
        let text = || std::str::from_utf8(code.body).map(Cow::Borrowed).map_err(brief);
        let entry = [wgpu::PassthroughShaderEntryPoint {
            name: code.entry.into(),
            workgroup_size: (units as u32, 1, 1),
        }];
        let mut native = wgpu::ShaderModuleDescriptorPassthrough {
            entry_points: Cow::Borrowed(&entry),
            ..Default::default()
        };
        match language {
            Language::Spirv => native.spirv = Some(bytemuck::pod_collect_to_vec(code.body).into()),
            Language::Msl => native.msl = Some(text()?),
            Language::Wgsl => {
                let descriptor =
                    wgpu::ShaderModuleDescriptor { label: None, source: wgpu::ShaderSource::Wgsl(text()?) };
                // SAFETY: our kernels stay within their buffers and their loops end.
                return Ok(unsafe {
                    device.create_shader_module_trusted(descriptor, wgpu::ShaderRuntimeChecks::unchecked())
                });
            }
        }
        // SAFETY: the code is CubeCL's output for this device, and `load` gives it the matching layout.
        Ok(unsafe { device.create_shader_module_passthrough(native) })
    }
}

/// A kernel as MSL; its number is the shared memory that it needs.
pub fn msl(kernel: &dyn Kernel, properties: &Arc<DeviceProperties>) -> Result<Vec<u8>> {
    let definition = kernel.define(properties);
    let entry = definition.settings.kernel_name.clone();
    let compiled = CppCompiler::<Metal>::default().compile(definition, &Default::default()).map_err(brief)?;
    // Metal's default is fast math, under which variants of one kernel could round differently.
    let source =
        format!("#pragma METAL fp math_mode(safe)\n#pragma METAL fp contract(off)\n{}", compiled.source);
    Ok(Code { entry: &entry, number: compiled.shared_memory_size as u32, body: source.as_bytes() }.to_bytes())
}

/// A kernel as SPIR-V, if it fits in `room` bytes of shared memory. Drivers do not check that, and would let
/// workgroups overwrite each other's.
pub fn spirv(
    kernel: &dyn Kernel,
    properties: &Arc<DeviceProperties>,
    options: &WgpuCompilationOptions,
    room: usize,
) -> Result<Vec<u8>> {
    let definition = kernel.define(properties);
    let entry = definition.settings.kernel_name.clone();
    let compiled = cubecl_spirv::SpirvCompiler.compile(definition, options).map_err(brief)?;
    if compiled.shared_size > room {
        return Err(format!("{entry} needs {} bytes of shared memory, of {room}", compiled.shared_size));
    }
    compiled.immediate_size.ok_or("the device has too little room for push constants")?;
    let words = spirv::pin_arithmetic(&compiled.assembled_module);
    Ok(Code { entry: &entry, number: 0, body: bytemuck::cast_slice(&words) }.to_bytes())
}

impl Launcher for Wgpu {
    fn target(&self) -> &Target {
        &self.target
    }

    fn free_memory(&self) -> Result<u64> {
        let left = |all: u64| all.saturating_sub(ALLOCATED.load(Ordering::Relaxed));
        let known = native::free_memory(&self.adapter).or(self.properties.memory.max_memory().map(left));
        known.ok_or_else(|| "the driver does not tell how much memory it has".into())
    }

    fn allocate(&self, size: u64, _constant: bool) -> Result<Handle> {
        let usage = wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC | wgpu::BufferUsages::COPY_DST;
        let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        let (buffer, address) = match self.shared.language {
            Language::Wgsl => (self.shared.device.create_buffer(&descriptor), 0),
            _ => native::buffer(&self.shared.device, &descriptor)?,
        };
        ALLOCATED.fetch_add(buffer.size(), Ordering::Relaxed);
        let memory = Memory { buffer, address };
        self.shared.check().map(|()| Handle::new(memory))
    }

    fn translate(&self, kernel: &dyn Kernel) -> Result<Vec<u8>> {
        match self.shared.language {
            Language::Msl => msl(kernel, &self.properties),
            Language::Spirv => spirv(kernel, &self.properties, &self.options, self.target.shared_bytes),
            Language::Wgsl => {
                let definition = kernel.define(&self.properties);
                let entry = definition.settings.kernel_name.clone();
                let source = WgslCompiler.compile(definition, &self.options).map_err(brief)?.to_string();
                Ok(Code { entry: &entry, number: 0, body: source.as_bytes() }.to_bytes())
            }
        }
    }

    fn load(&self, kernel: &dyn Kernel, code: &[u8]) -> Result<Handle> {
        let (code, count) = (Code::parse(code)?, kernel.buffers());
        let Shared { device, language, .. } = &*self.shared;
        let scopes = [wgpu::ErrorFilter::Validation, wgpu::ErrorFilter::Internal]
            .map(|filter| device.push_error_scope(filter));
        let entry = |binding: usize| {
            let ty = match binding == count && *language == Language::Msl {
                true => wgpu::BufferBindingType::Uniform,
                false => wgpu::BufferBindingType::Storage { read_only: binding == count },
            };
            let ty = wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None };
            wgpu::BindGroupLayoutEntry {
                binding: binding as u32,
                visibility: wgpu::ShaderStages::COMPUTE,
                ty,
                count: None,
            }
        };
        let entries: Vec<_> = (0..=count).map(entry).collect();
        let layout = if *language == Language::Spirv {
            device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                immediate_size: 8 * entries.len() as u32,
                ..Default::default()
            })
        } else {
            let group = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
                label: None,
                entries: &entries,
            });
            device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                bind_group_layouts: &[Some(&group)],
                ..Default::default()
            })
        };
        let pipeline = self.module(&code, kernel.units()).map(|module| {
            device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: Some(code.entry),
                layout: Some(&layout),
                module: &module,
                entry_point: Some(code.entry),
                compilation_options: wgpu::PipelineCompilationOptions {
                    zero_initialize_workgroup_memory: false,
                    ..Default::default()
                },
                cache: None,
            })
        });
        let errors: Vec<_> = scopes.into_iter().rev().filter_map(|scope| block_on(scope.pop())).collect();
        errors.last().map_or(pipeline.map(Handle::new), |error| Err(brief(error)))
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(Encoder::new(self.shared.clone())))
    }
}
