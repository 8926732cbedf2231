//! The conformance suite on every instruction set that this processor has, and the memory limits.

use fulmar_core::{
    Attend, CacheFormat, Device, DeviceError, DeviceInfo, Executor, Float, Heads, Layout, LoadOptions, Norm,
    Op, Phase, Plan, Pool, Progress, Rope, Segment, Step, Token, check, random::Random,
};
use fulmar_cpu::{Cpu, Isa};

fn conforms<D: Device>(group: &str, device: impl Fn(Cpu) -> D) {
    let mut failures = Vec::new();
    for (isa, threads) in Isa::available().zip([3, 1, 2].into_iter().cycle()) {
        let cases: Vec<_> = check::all().into_iter().filter(|case| case.name.starts_with(group)).collect();
        assert!(!cases.is_empty());
        let failed = check::failures(&device(Cpu::new(Some(threads)).with_isa(isa)), cases);
        failures.extend(failed.into_iter().map(|failure| format!("{isa} {failure}")));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

macro_rules! groups {
    ($($group:ident)*) => {$(
        #[test]
        fn $group() {
            conforms(stringify!($group), |cpu| cpu);
        }
    )*};
}
groups!(layout shape attention block experts recurrent draft sampling identity function);

/// Takes the default cache where the suite asks for bf16.
struct DefaultCache(Cpu);

impl Device for DefaultCache {
    fn info(&self) -> DeviceInfo {
        self.0.info()
    }

    fn load(
        &self,
        plan: &Plan,
        options: &LoadOptions,
        progress: Progress,
    ) -> Result<Box<dyn Executor>, DeviceError> {
        let cache = if options.cache == CacheFormat::Bf16 { CacheFormat::Auto } else { options.cache };
        self.0.load(plan, &LoadOptions { cache, ..options.clone() }, progress)
    }

    fn bandwidth(&self) -> Result<f64, DeviceError> {
        self.0.bandwidth()
    }
}

#[test]
fn the_default_cache_conforms() {
    for group in ["attention", "identity/batch-bf16", "identity/draft-bf16", "identity/prefill-bf16"] {
        conforms(group, DefaultCache);
    }
}

#[test]
fn attention_over_many_keys() {
    check::long_attention(32_768).run(&Cpu::new(None)).unwrap();
}

/// One attention layer. Its weights are made only when they are read.
fn plan(vocabulary: usize) -> Plan {
    let mut random = Random::new(1);
    let mut matrix = |rows| random.matrix(rows, 64, Layout::Float(Float::Bf16), 0.1);
    let norm = Norm::rms([1.0; 64].into(), 1e-5);
    let rope = Rope::new(1e4, 64);
    let heads = Heads {
        query: 1,
        key_value: 1,
        size: 64,
        norms: None,
        rope,
        scale: 0.125,
        cap: None,
        window: None,
        sinks: None,
    };
    let ops = vec![
        Op::Project { norm: norm.clone(), parts: vec![matrix(3 * 64).into()] },
        Op::Attend(Attend::new(heads, 0)),
        Op::Accumulate(matrix(64).into()),
    ];
    Plan {
        embedding: matrix(vocabulary),
        ops,
        norm,
        head: matrix(vocabulary),
        pools: vec![Pool { window: None }],
        ends: Default::default(),
        draft: None,
    }
}

#[test]
fn a_model_that_cannot_fit_is_refused_before_it_is_read() {
    let capped = LoadOptions { memory: Some(1000), ..LoadOptions::new(64) };
    for (plan, options) in [(plan(1 << 44), LoadOptions::new(64)), (plan(16), capped)] {
        let error =
            Cpu::new(Some(1)).load(&plan, &options, &|_, _| panic!("weights were read")).err().unwrap();
        assert!(matches!(error, DeviceError::OutOfMemory { what: "the model", .. }), "{error}");
    }
}

#[test]
fn the_cache_grows_as_pages_are_named_and_refuses_to_pass_its_limit() {
    let options = LoadOptions { memory: Some(4 << 20), ..LoadOptions::new(64) };
    let mut executor = Cpu::new(Some(1)).load(&plan(16), &options, &|_, _| ()).unwrap();
    let capacity = executor.capacity();
    let pages = capacity.cache_bytes / capacity.page_bytes[0];
    let mut write = |page: u64| {
        let segment =
            Segment { tokens: vec![Token::Known(1)], pages: vec![vec![page as u32]], ..Segment::default() };
        executor.submit(&Step::new(Phase::Decode, vec![segment]))?;
        executor.collect().map(|_| executor.peak_memory())
    };
    let first = write(0).unwrap();
    assert!(matches!(write(pages), Err(DeviceError::OutOfMemory { what: "the cache", .. })));
    assert_eq!(write(0).unwrap(), first);
    assert_eq!(write(pages - 1).unwrap(), first + (pages - 1) * capacity.page_bytes[0]);
}

#[test]
fn kernels_that_the_processor_lacks_are_refused_by_name() {
    let missing = if cfg!(target_arch = "aarch64") { Isa::Avx2 } else { Isa::Neon };
    let error = Cpu::new(Some(1)).with_isa(missing).bandwidth().unwrap_err().to_string();
    assert!(error.contains(&format!("no `{missing}` kernels")) && error.contains("portable"), "{error}");
}
