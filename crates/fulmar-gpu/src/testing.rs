//! Every way of running the kernels that this machine has, for tests.

use crate::{
    Gpu,
    launch::{
        cuda::Cuda,
        wgpu::{Wgpu, adapters},
    },
};
use cubecl::wgpu::wgpu::Backends;
use fulmar_core::{
    Device, DeviceInfo,
    check::{self, Case},
};
use std::{io::Write, sync::OnceLock};

/// CUDA with each generation of instructions that the device runs, then the first Metal or Vulkan adapter
/// with its native language and with WGSL. None has been through the self-check.
///
/// `FULMAR_TEST_GPU` keeps only those whose kernels' description contains one of its `|`-separated texts.
///
/// # Panics
/// If there are none although `FULMAR_REQUIRE_GPU` is set.
pub fn devices() -> Vec<Gpu> {
    static DEVICES: OnceLock<Vec<Gpu>> = OnceLock::new();
    DEVICES.get_or_init(find).clone()
}

fn find() -> Vec<Gpu> {
    let mut found: Vec<Gpu> =
        [i32::MAX, 80, 70].into_iter().filter_map(|newest| Cuda::open(newest).ok()).map(Gpu::new).collect();
    if let Some(adapter) = adapters(Backends::METAL | Backends::VULKAN).first() {
        found.extend(
            [true, false].into_iter().filter_map(|native| Wgpu::open(adapter, native).ok()).map(Gpu::new),
        );
    }
    found.dedup_by_key(|gpu| gpu.info());
    found.retain(|gpu| is_wanted("FULMAR_TEST_GPU", &gpu.info().kernels));
    if found.is_empty() {
        assert!(
            std::env::var_os("FULMAR_REQUIRE_GPU").is_none(),
            "FULMAR_REQUIRE_GPU is set, but no GPU driver works"
        );
        // The test harness captures `eprintln!`, but not a direct write.
        let _ = writeln!(std::io::stderr(), "GPU tests skipped: no CUDA, Vulkan or Metal driver was found");
    }
    found
}

/// Between them, these cases reach every kernel and every way of decoding weights.
const SAMPLE: &[&str] = &[
    "layout/f16",
    "layout/q8_0",
    "layout/q4_k",
    "layout/q6_k",
    "layout/iq4_nl",
    "layout/gf4",
    "layout/affine3",
    "layout/e4m3-blocks",
    "layout/mixed-project",
    "shape/large-values-bf16",
    "attention/edges",
    "attention/long",
    "attention/options",
    "attention/mixed-heads",
    "attention/window-100",
    "attention/cache-q8-rolling",
    "attention/heads-5:1x80",
    "block/scales",
    "block/parallel",
    "block/head-norms",
    "block/layer-inputs",
    "experts/shared-alike",
    "experts/clamped-mxfp4",
    "experts/beside-after-join",
    "recurrent/drafts",
    "draft/block",
    "draft/chain",
    "sampling/adjustments",
    "sampling/picked-tokens",
    "sampling/non-finite",
    "identity/batch-bf16",
    "identity/draft-bf16",
    "function/fused-masks",
    "function/plain-masks",
];

/// Whether tests try only a sample on a device. Software drivers take seconds to compile each kernel, so
/// they get one unless `FULMAR_TEST_ALL` is set.
pub fn is_sampled(info: &DeviceInfo) -> bool {
    info.software && std::env::var_os("FULMAR_TEST_ALL").is_none()
}

/// The conformance cases for a device. `FULMAR_TEST_CASES` chooses instead those whose name contains one of
/// its `|`-separated texts, and `FULMAR_TEST_LONG` adds attention over 131,072 keys.
pub fn cases(info: &DeviceInfo) -> Vec<Case> {
    let mut cases = check::all();
    assert!(SAMPLE.iter().all(|name| cases.iter().any(|case| case.name == *name)));
    if is_sampled(info) && std::env::var_os("FULMAR_TEST_CASES").is_none() {
        let quick = check::quick();
        cases.retain(|case| {
            let sampled = info.kernels != "WGSL" && SAMPLE.contains(&case.name.as_str());
            sampled || quick.iter().any(|quick| quick.name == case.name)
        });
    }
    cases.retain(|case| is_wanted("FULMAR_TEST_CASES", &case.name));
    cases.extend(std::env::var_os("FULMAR_TEST_LONG").map(|_| check::long_attention(131_072)));
    cases
}

fn is_wanted(variable: &str, name: &str) -> bool {
    std::env::var(variable).map_or(true, |wanted| wanted.split('|').any(|text| name.contains(text)))
}

#[test]
fn every_device_matches_the_reference() {
    use std::sync::atomic::{AtomicUsize, Ordering};
    let (devices, next) = (devices(), AtomicUsize::new(0));
    let mut jobs = Vec::new();
    for gpu in devices {
        jobs.extend(cases(&gpu.info()).into_iter().map(|case| (gpu.clone(), case)));
        // The cases are too small to fill a real device with prefill's largest workgroups.
        let mut target = crate::launch::Target { processors: 1, ..gpu.0.target().clone() };
        if target.products != crate::launch::Products::Narrow {
            target.info.kernels += ", as if one multiprocessor";
            let small = Gpu(gpu.0.with_target(target));
            let long =
                |case: &Case| ["rows-", "prefill-", "mixed-"].iter().any(|part| case.name.contains(part));
            jobs.extend(cases(&gpu.info()).into_iter().filter(long).map(|case| (small.clone(), case)));
        }
    }
    // Plain threads: a case blocks on its device, and compiles on rayon's.
    let worker = || {
        let taken = std::iter::from_fn(|| jobs.get(next.fetch_add(1, Ordering::Relaxed)));
        let failed = taken.filter(|(gpu, case)| {
            let outcome = case.run(gpu);
            println!(
                "{} with {}, {}: {}",
                gpu.info(),
                gpu.info().kernels,
                case.name,
                outcome.as_ref().err().map_or("ok", |error| error)
            );
            outcome.is_err()
        });
        failed.count()
    };
    let failures: usize = std::thread::scope(|scope| {
        let workers: Vec<_> = (0..rayon::current_num_threads()).map(|_| scope.spawn(worker)).collect();
        workers.into_iter().map(|worker| worker.join().unwrap()).sum()
    });
    assert_eq!(failures, 0);
}
