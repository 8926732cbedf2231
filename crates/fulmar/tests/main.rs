mod cli;
mod completions;
mod determinism;
mod drafters;
mod fixtures;
mod tune;

use fulmar::Device;
use std::{
    path::{Path, PathBuf},
    process::{Child, Command, Output},
};

/// The CPU, and every GPU path that works here and is worth trying on this model.
#[cfg_attr(not(feature = "gpu"), allow(unused_variables))]
fn devices(model: &str) -> Vec<Box<dyn Device>> {
    let cpu: Box<dyn Device> = Box::new(fulmar_cpu::Cpu::new(None));
    #[cfg(feature = "gpu")]
    let gpus = {
        use fulmar_gpu::testing::{devices, is_sampled};
        let name = model
            .trim_start_matches("models/")
            .trim_start_matches("families/")
            .trim_end_matches("/checkpoint");
        let sample = [
            "llama",
            "mistral",
            "qwen2",
            "qwen3",
            "qwen3.5-moe",
            "gemma2",
            "trained/dflash2",
            "heads/qwen3.5",
        ];
        let tries = move |info: fulmar_core::DeviceInfo| {
            !is_sampled(&info)
                || if info.kernels == "WGSL" { name == "qwen3" } else { sample.contains(&name) }
        };
        devices().into_iter().filter(move |gpu| tries(gpu.info())).map(|gpu| Box::new(gpu) as _)
    };
    #[cfg(not(feature = "gpu"))]
    let gpus = [];
    [cpu].into_iter().chain(gpus).collect()
}

fn signal(name: &str, child: Child) -> Output {
    assert!(
        Command::new("sh").arg("-c").arg(format!("kill -{name} {}", child.id())).status().unwrap().success()
    );
    child.wait_with_output().unwrap()
}

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures")
}

fn read(model: &Path) -> fulmar_core::Plan {
    let model = fulmar_models::load(model.to_str().unwrap(), &Default::default(), &|_| ()).unwrap();
    fulmar_engine::lower(&model.description)
}
