//! The CUDA launcher: streams, graphs and dependent launch on the driver API.

use super::{
    Buffer, Code, Command, Handle, Launcher, Products, Queue, Result, Target, brief, cublas::Cublas, nvrtc,
};
use crate::kernels::{Isa, Kernel};
use cudarc::driver::{
    CudaContext, CudaEvent, CudaStream, result,
    sys::{self, CUdevice_attribute::*},
};
use fulmar_core::DeviceInfo;
use std::{
    collections::VecDeque,
    ffi::{CString, c_void},
    ptr::null_mut,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

pub struct Cuda {
    context: Arc<CudaContext>,
    architecture: String,
    target: Target,
}

/// Freeing memory or a cuBLASLt handle waits for the whole device, which would break a recording on another
/// thread.
pub(super) fn exclusive() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

fn check(code: sys::CUresult) -> Result<()> {
    code.result().map_err(brief)
}

impl Cuda {
    pub fn has_driver() -> bool {
        // SAFETY: this only tries to load NVIDIA's driver library.
        let present = unsafe { sys::is_culib_present() };
        present && CudaContext::device_count().is_ok_and(|count| count > 0)
    }

    /// Opens the first visible device, using no instruction newer than compute capability `newest`.
    pub fn open(newest: i32) -> Result<Self> {
        if !Self::has_driver() {
            return Err(
                "no NVIDIA driver with a device was found; install one, or choose another `--device`".into(),
            );
        }
        let compiler =
            nvrtc::version().ok_or("CUDA needs NVRTC; install the CUDA toolkit, or set CUDA_PATH to it")?;
        let context = CudaContext::new(0).map_err(brief)?;
        let attribute = |which| context.attribute(which).map_err(brief);
        let (major, minor) = context.compute_capability().map_err(brief)?;
        let capability = (10 * major + minor).min(newest);
        let isa = Isa { ptx: capability >= 80, overlap: capability >= 90, half: false };
        let hopper = capability == 90;
        let products = if isa.ptx && Cublas::is_present() { Products::Cublas } else { Products::Narrow };
        let units =
            [(hopper, ", wgmma"), (isa.ptx && !hopper, ", mma.sync"), (!isa.ptx, ", no matrix units")];
        let features = units.into_iter().chain([(isa.overlap, ", dependent launch")]);
        let mut kernels = format!("sm_{major}{minor}");
        kernels.extend(features.filter(|feature| feature.0).map(|feature| feature.1));
        kernels += if products == Products::Cublas { ", cuBLASLt" } else { ", no cuBLASLt" };
        let mut driver = 0;
        // SAFETY: the driver is loaded, and the pointer is to a local.
        check(unsafe { sys::cuDriverGetVersion(&mut driver) })?;
        // A device that imitates an older one also takes the shared memory of a desktop card.
        let most = if capability < 10 * major + minor { 99 << 10 } else { usize::MAX };
        let shared_bytes =
            most.min(attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize);
        let target = Target {
            info: DeviceInfo {
                backend: "cuda",
                name: context.name().map_err(brief)?,
                kernels,
                software: false,
            },
            driver: format!("driver {driver}, NVRTC {compiler}"),
            isa,
            hopper,
            products,
            plane: 32,
            processors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            units: 1024,
            shared_bytes,
            // Kernels index words with 32 bits.
            buffer_bytes: 1 << 34,
            choices: Default::default(),
        };
        Ok(Self {
            context,
            architecture: format!("sm_{major}{minor}{}", if hopper { "a" } else { "" }),
            target,
        })
    }
}

/// A driver object, released in its context.
struct Owned<T: Copy> {
    raw: T,
    context: Arc<CudaContext>,
    release: unsafe fn(T) -> sys::CUresult,
}

// SAFETY: driver objects may be used from any thread on which their context is current.
unsafe impl<T: Copy> Send for Owned<T> {}
// SAFETY: as above; the driver locks internally.
unsafe impl<T: Copy> Sync for Owned<T> {}

impl<T: Copy> Owned<T> {
    /// Calls a driver function that creates an object through an out-pointer.
    fn create(
        context: &Arc<CudaContext>,
        create: impl FnOnce(*mut T) -> sys::CUresult,
        release: unsafe fn(T) -> sys::CUresult,
    ) -> Result<Self> {
        context.bind_to_thread().map_err(brief)?;
        let mut raw = std::mem::MaybeUninit::uninit();
        check(create(raw.as_mut_ptr()))?;
        // SAFETY: the call succeeded, so it wrote the object.
        Ok(Self { raw: unsafe { raw.assume_init() }, context: context.clone(), release })
    }
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        let _alone = exclusive();
        if self.context.bind_to_thread().is_ok() {
            // SAFETY: this is the only owner. The driver defers the release until queued work is done.
            unsafe { (self.release)(self.raw) };
        }
    }
}

pub(super) fn address(buffer: &Buffer) -> sys::CUdeviceptr {
    buffer.handle.get::<Owned<sys::CUdeviceptr>>().raw
}

struct Function {
    function: Owned<sys::CUfunction>,
    _module: Owned<sys::CUmodule>,
    units: u32,
    shared: u32,
}

struct Graph {
    graph: Owned<sys::CUgraphExec>,
    /// Keeps the kernels and buffers alive.
    _commands: Vec<Command<Handle>>,
}

impl Launcher for Cuda {
    fn target(&self) -> &Target {
        &self.target
    }

    fn free_memory(&self) -> Result<u64> {
        self.context.bind_to_thread().map_err(brief)?;
        Ok(result::mem_get_info().map_err(brief)?.0 as u64)
    }

    fn allocate(&self, bytes: u64, _constant: bool) -> Result<Handle> {
        // SAFETY: `create` passes a valid pointer with the context current.
        let allocate = |out| unsafe { sys::cuMemAlloc_v2(out, bytes as usize) };
        Owned::create(&self.context, allocate, sys::cuMemFree_v2).map(Handle::new)
    }

    fn translate(&self, kernel: &dyn Kernel) -> Result<Vec<u8>> {
        nvrtc::translate(kernel, &self.architecture)
    }

    fn load(&self, kernel: &dyn Kernel, code: &[u8]) -> Result<Handle> {
        let Code { entry, number: shared, body } = Code::parse(code)?;
        let (entry, cubin) = (CString::new(entry).map_err(brief)?, body.to_vec());
        // SAFETY: the image came from NVRTC, and the module outlives its function.
        unsafe {
            let module = Owned::create(
                &self.context,
                |out| sys::cuModuleLoadData(out, cubin.as_ptr().cast()),
                sys::cuModuleUnload,
            )?;
            let find = |out| sys::cuModuleGetFunction(out, module.raw, entry.as_ptr());
            let function = Owned::create(&self.context, find, |_| sys::CUresult::CUDA_SUCCESS)?;
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            check(sys::cuFuncSetAttribute(function.raw, limit, shared as i32))?;
            Ok(Handle::new(Function { function, _module: module, units: kernel.units() as u32, shared }))
        }
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(Stream {
            stream: self.context.new_stream().map_err(brief)?,
            overlap: self.target.isa.overlap,
            cublas: None,
            idle: VecDeque::new(),
            reads: VecDeque::new(),
        }))
    }
}

/// Page-locked host memory, and the event after which its last transfer is over.
struct Staging {
    memory: Owned<*mut c_void>,
    bytes: usize,
    done: CudaEvent,
}

struct Stream {
    stream: Arc<CudaStream>,
    overlap: bool,
    cublas: Option<Cublas>,
    /// Least recently used first.
    idle: VecDeque<Staging>,
    reads: VecDeque<(Staging, usize)>,
}

impl Stream {
    fn bind(&self) -> Result<sys::CUstream> {
        self.stream.context().bind_to_thread().map_err(brief)?;
        Ok(self.stream.cu_stream())
    }

    /// Enough are kept that the oldest is free by the time it is needed again.
    fn staging(&mut self, bytes: usize) -> Result<Staging> {
        if let Some(oldest) = (self.idle.len() >= 4).then(|| self.idle.pop_front()).flatten() {
            oldest.done.synchronize().map_err(brief)?;
            if oldest.bytes >= bytes {
                return Ok(oldest);
            }
        }
        let (context, bytes) = (self.stream.context(), bytes.next_power_of_two().max(1 << 20));
        // SAFETY: `create` passes a valid pointer with the context current.
        let memory =
            Owned::create(context, |out| unsafe { sys::cuMemHostAlloc(out, bytes, 0) }, sys::cuMemFreeHost)?;
        Ok(Staging { memory, bytes, done: context.new_event(None).map_err(brief)? })
    }

    fn issue(&mut self, commands: &[Command<Handle>]) -> Result<()> {
        let stream = self.bind()?;
        // Only our own kernels are known to wait for their predecessors, which later ones rely on.
        let mut after_ours = false;
        for command in commands {
            match command {
                Command::Launch { kernel, grid, buffers } => {
                    launch(stream, kernel.get(), *grid, buffers, self.overlap && after_ours)?;
                    after_ours = true;
                }
                Command::Cublas(product) => {
                    let cublas = match &mut self.cublas {
                        Some(cublas) => cublas,
                        none => none.insert(Cublas::new()?),
                    };
                    cublas.multiply(product, stream)?;
                    after_ours = false;
                }
                Command::Break => after_ours = false,
            }
        }
        Ok(())
    }
}

fn launch(
    stream: sys::CUstream,
    kernel: &Function,
    grid: [usize; 3],
    buffers: &[Buffer],
    overlap: bool,
) -> Result<()> {
    // The last parameter points to buffer lengths, which no kernel reads.
    let mut addresses: Vec<_> = buffers.iter().map(address).chain([address(&buffers[0])]).collect();
    let mut parameters: Vec<*mut c_void> =
        addresses.iter_mut().map(|at| std::ptr::from_mut(at).cast()).collect();
    // SAFETY: all-zero is a valid attribute. The parameters match the kernel's, and outlive the call.
    unsafe {
        let mut attribute: sys::CUlaunchAttribute = std::mem::zeroed();
        attribute.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        attribute.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: grid[0] as u32,
            gridDimY: grid[1] as u32,
            gridDimZ: grid[2] as u32,
            blockDimX: kernel.units,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: kernel.shared,
            hStream: stream,
            attrs: &mut attribute,
            numAttrs: overlap.into(),
        };
        check(sys::cuLaunchKernelEx(&config, kernel.function.raw, parameters.as_mut_ptr(), null_mut()))
    }
}

impl Queue for Stream {
    fn write(&mut self, buffer: &Buffer, offset: u64, bytes: &[u8]) -> Result<()> {
        assert!(offset + bytes.len() as u64 <= buffer.bytes);
        let (stream, staging) = (self.bind()?, self.staging(bytes.len())?);
        // SAFETY: both ranges are in bounds, and the staging memory is not reused before its event.
        unsafe {
            std::ptr::copy_nonoverlapping(bytes.as_ptr(), staging.memory.raw.cast(), bytes.len());
            check(sys::cuMemcpyHtoDAsync_v2(
                address(buffer) + offset,
                staging.memory.raw,
                bytes.len(),
                stream,
            ))?;
        }
        staging.done.record(&self.stream).map_err(brief)?;
        self.idle.push_back(staging);
        Ok(())
    }

    fn copy(&mut self, from: &Buffer, to: &Buffer) -> Result<()> {
        assert!(from.bytes <= to.bytes);
        // SAFETY: both ranges are in bounds.
        check(unsafe {
            sys::cuMemcpyDtoDAsync_v2(address(to), address(from), from.bytes as usize, self.bind()?)
        })
    }

    fn run(&mut self, commands: Vec<Command<Handle>>) -> Result<()> {
        self.issue(&commands)
    }

    fn record(&mut self, commands: Vec<Command<Handle>>) -> Result<Handle> {
        let (stream, context) = (self.bind()?, self.stream.context().clone());
        let alone = exclusive();
        // SAFETY: the capture is always ended, and the graph is live while it is instantiated.
        let graph = unsafe {
            check(sys::cuStreamBeginCapture_v2(
                stream,
                sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
            ))?;
            let issued = self.issue(&commands);
            let captured =
                Owned::create(&context, |out| sys::cuStreamEndCapture(stream, out), sys::cuGraphDestroy);
            drop(alone);
            let captured = issued.and(captured)?;
            Owned::create(
                &context,
                |out| sys::cuGraphInstantiateWithFlags(out, captured.raw, 0),
                sys::cuGraphExecDestroy,
            )?
        };
        Ok(Handle::new(Graph { graph, _commands: commands }))
    }

    fn replay(&mut self, recording: &Handle) -> Result<()> {
        // SAFETY: the graph keeps everything that it uses alive.
        check(unsafe { sys::cuGraphLaunch(recording.get::<Graph>().graph.raw, self.bind()?) })
    }

    fn start_read(&mut self, buffer: &Buffer, bytes: usize) -> Result<()> {
        assert!(bytes as u64 <= buffer.bytes);
        let (stream, staging) = (self.bind()?, self.staging(bytes)?);
        // SAFETY: both ranges are in bounds, and the staging memory is not read before its event.
        check(unsafe { sys::cuMemcpyDtoHAsync_v2(staging.memory.raw, address(buffer), bytes, stream) })?;
        staging.done.record(&self.stream).map_err(brief)?;
        self.reads.push_back((staging, bytes));
        Ok(())
    }

    fn lend_read(&mut self, look: &mut dyn FnMut(&[u32])) -> Result<()> {
        let (staging, bytes) = self.reads.pop_front().expect("a read was started");
        staging.done.synchronize().map_err(brief)?;
        // SAFETY: the transfer has filled these bytes of page-aligned memory.
        look(unsafe { std::slice::from_raw_parts(staging.memory.raw.cast::<u32>(), bytes / 4) });
        self.idle.push_front(staging);
        Ok(())
    }

    fn forget_read(&mut self) {
        self.idle.extend(self.reads.pop_back().map(|(staging, _)| staging));
    }

    fn drain(&mut self) -> Result<()> {
        self.stream.synchronize().map_err(brief)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // A failed stream has no work left to wait for.
        let _ = self.drain();
    }
}
