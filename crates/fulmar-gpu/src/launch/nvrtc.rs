//! Turns kernels into CUDA C++ and that into machine code, with libraries found at run time.

use super::{Code, Result, brief};
use crate::kernels::Kernel;
use cubecl::Compiler;
use cubecl_cpp::{shared::CppCompiler, target::Cuda};
use cudarc::nvrtc::{result, sys};
use std::{
    ffi::{CStr, CString},
    path::PathBuf,
    sync::Arc,
};

/// Loads a toolkit's library if it is in a usual place but off the loader's path, so that a later search
/// by name finds it.
pub fn preload(name: &str) {
    let named = ["CUDA_PATH", "CUDA_HOME"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
    let roots = named.chain(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
    let folders = roots.flat_map(|root| ["lib64", "lib"].map(|folder| root.join(folder)));
    let prefix = format!("lib{name}.so.");
    let mut files = folders.filter_map(|folder| folder.read_dir().ok()).flatten().flatten();
    if let Some(file) = files.find(|file| file.file_name().to_string_lossy().starts_with(&prefix)) {
        // SAFETY: it is NVIDIA's library, from a toolkit that the user installed.
        std::mem::forget(unsafe { libloading::Library::new(file.path()) });
    }
}

/// NVRTC's version, if it is installed.
pub fn version() -> Option<String> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the function is called only once its library is known to load.
    unsafe {
        if !sys::is_culib_present() {
            ["nvrtc-builtins", "nvrtc"].into_iter().for_each(preload);
        }
        sys::is_culib_present().then(|| sys::nvrtcVersion(&mut major, &mut minor))?;
    }
    Some(format!("{major}.{minor}"))
}

/// A kernel's entry point, the shared memory it needs, and its CUDA C++.
pub fn source(kernel: &dyn Kernel) -> Result<(String, usize, String)> {
    let mut properties = super::properties(32);
    properties.hardware.max_vector_size = usize::MAX;
    cubecl_cpp::register_supported_types(&mut properties);
    let definition = kernel.define(&Arc::new(properties));
    let entry = definition.settings.kernel_name.clone();
    let compiled = CppCompiler::<Cuda>::default().compile(definition, &Default::default()).map_err(brief)?;
    // `__restrict__` would let the compiler move loads ahead of the wait for the previous kernel. It is
    // also untrue, since one buffer may be passed twice.
    let mut source = compiled.source.replace("__restrict__", "");
    if kernel.cluster() > 1 {
        source = source.replace(
            "__launch_bounds__",
            &format!("__cluster_dims__({}, 1, 1) __launch_bounds__", kernel.cluster()),
        );
    }
    if let Some(resident) = kernel.resident() {
        let bounds = format!("__launch_bounds__({}", kernel.units());
        source = source.replace(&bounds, &format!("{bounds}, {resident}"));
    }
    // Whole warps reach every shuffle, and must be made to: the active mask may lack some that lag.
    Ok((entry, compiled.shared_memory_size, source.replace("__activemask()", "0xffffffffu")))
}

/// Compiles a kernel for an architecture such as `sm_90a`.
pub fn translate(kernel: &dyn Kernel, architecture: &str) -> Result<Vec<u8>> {
    let (entry, shared, source) = source(kernel)?;
    let source = CString::new(source).map_err(brief)?;
    let program = result::create_program(&source, None).map_err(brief)?;
    // Contraction is off so that variants of one kernel round alike.
    let options = [
        &format!("--gpu-architecture={architecture}"),
        "--fmad=false",
        "-w",
        "--prec-div=false",
        "--prec-sqrt=false",
    ];
    // SAFETY: `program` is live until it is destroyed here, and the buffer has the size that NVRTC gave.
    let cubin = unsafe {
        let cubin = if result::compile_program(program, &options).is_ok() {
            let mut size = 0;
            sys::nvrtcGetCUBINSize(program, &mut size);
            let mut cubin = vec![0u8; size];
            sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result().map(|()| cubin).map_err(brief)
        } else {
            let log = result::get_program_log(program).map_err(brief)?;
            Err(format!("NVRTC refused {entry}: {}", brief(CStr::from_ptr(log.as_ptr()).to_string_lossy())))
        };
        result::destroy_program(program).map_err(brief)?;
        cubin?
    };
    Ok(Code { entry: &entry, number: shared as u32, body: &cubin }.to_bytes())
}
