//! Whole models against logits from an independent implementation, on every back end.
//!
//! `FULMAR_FIXTURES` names another folder of the same layout. `--nocapture` shows each error's size.

use crate::{devices, read};
use fulmar_core::{
    CacheFormat, Device, Executor, Layout, LoadOptions, Op, PAGE, Phase, Pick, Plan, Segment, Step, Token,
};
use fulmar_cpu::{Cpu, Isa};
use safetensors::SafeTensors;
use std::{
    fs,
    iter::zip,
    ops::Range,
    path::{Path, PathBuf},
};

/// One model in one format.
struct Fixture {
    name: String,
    plan: Plan,
    tokens: Vec<u32>,
    /// `[tokens, vocabulary]`.
    logits: Vec<f32>,
}

impl Fixture {
    /// Each form of the model that a file of expected logits lists.
    fn open(path: &Path) -> Vec<Self> {
        let bytes = fs::read(path).unwrap();
        let header = SafeTensors::read_metadata(&bytes).unwrap().1;
        let tensors = SafeTensors::deserialize(&bytes).unwrap();
        let words = |name| tensors.tensor(name).unwrap().data().as_chunks::<4>().0.iter().copied();
        let form = |name: &str| Self {
            name: name.into(),
            plan: read(&path.with_file_name(name)),
            tokens: words("tokens").map(u32::from_le_bytes).collect(),
            logits: words("logits").map(f32::from_le_bytes).collect(),
        };
        header.metadata().as_ref().unwrap()["model"].split(',').map(form).collect()
    }

    /// Rounding to bf16 leaves errors near 1% of the logits' size, and rounding activations to 8 bits
    /// for quantised weights about twice that, or 7% in the worst row of a sensitive model. A delta net
    /// does the same in transformers. A wrong operation leaves tens of percent.
    fn tolerance(&self) -> f64 {
        let mut linears = self.plan.ops.iter().flat_map(Op::linears);
        let quantised = linears.any(|linear| matches!(linear.weights.layout, Layout::Quant(_)));
        match (quantised, self.plan.rules().next()) {
            (false, _) => 0.04,
            (true, None) => 0.08,
            (true, Some(_)) => 0.1,
        }
    }

    /// Runs some rows, and returns the worst relative error among the `checked` ones.
    fn run(&self, executor: &mut dyn Executor, phase: Phase, rows: Range<usize>, checked: &[usize]) -> f64 {
        let segment = Segment {
            tokens: self.tokens[rows.clone()].iter().map(|&id| Token::Known(id)).collect(),
            start: rows.start,
            pages: vec![(0..rows.end.div_ceil(PAGE) as u32).collect(); self.plan.pools.len()],
            picks: checked
                .iter()
                .map(|row| Pick { row: row - rows.start, logits: true, ..Pick::default() })
                .collect(),
            ..Segment::default()
        };
        executor.submit(&Step::new(phase, vec![segment])).unwrap();
        let results = executor.collect().unwrap();
        assert_eq!(results.len(), checked.len());
        let vocabulary = self.plan.vocabulary();
        let error = |(row, picked): (&usize, fulmar_core::Picked)| {
            let (actual, expected) = (picked.logits.unwrap(), &self.logits[row * vocabulary..][..vocabulary]);
            assert!(actual.len() == vocabulary && actual.iter().all(|logit| logit.is_finite()));
            let squares = zip(actual, expected).map(|(a, e)| f64::from(a - e).powi(2)).sum::<f64>();
            (squares / expected.iter().map(|&e| f64::from(e).powi(2)).sum::<f64>()).sqrt()
        };
        zip(checked, results).map(error).fold(0.0, f64::max)
    }

    fn prefill(&self, executor: &mut dyn Executor, length: usize) -> f64 {
        let capacity = executor.capacity();
        let chunk = |start: usize| {
            let rows = start..length.min(start + capacity.prefill_rows);
            let checked: Vec<_> = rows.clone().step_by(rows.len().div_ceil(capacity.decode_rows)).collect();
            self.run(executor, Phase::Prefill, rows, &checked)
        };
        (0..length).step_by(capacity.prefill_rows).map(chunk).fold(0.0, f64::max)
    }

    /// The worst errors in prefill and in cached decoding.
    fn errors(&self, executor: &mut dyn Executor) -> [f64; 2] {
        let length = self.tokens.len();
        // Recurrent state cannot go back, so the sequence starts over before its last rows are decoded,
        // singly and then a few at once.
        let (mut start, mut decode) = (length.saturating_sub(16), 0f64);
        let prefill = self.prefill(executor, length).max(self.prefill(executor, start));
        for count in [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 6] {
            let rows = start..length.min(start + count);
            if !rows.is_empty() {
                decode = decode.max(self.run(executor, Phase::Decode, rows.clone(), &Vec::from_iter(rows)));
            }
            start += count;
        }
        [prefill, decode]
    }
}

fn expected_files(path: &Path) -> Vec<PathBuf> {
    if !path.is_dir() {
        return Vec::from_iter(
            path.to_string_lossy().ends_with(".expected.safetensors").then(|| path.into()),
        );
    }
    let mut paths: Vec<_> =
        fs::read_dir(path).unwrap().flat_map(|entry| expected_files(&entry.unwrap().path())).collect();
    paths.sort();
    paths
}

#[test]
fn logits_match_in_prefill_and_cached_decoding() {
    let folder = std::env::var_os("FULMAR_FIXTURES").map_or_else(crate::fixtures, Into::into);
    let paths = expected_files(&folder);
    assert!(!paths.is_empty(), "{} holds no fixtures", folder.display());

    let mut failures = Vec::new();
    for (form, fixture) in paths.iter().flat_map(|path| Fixture::open(path).into_iter().enumerate()) {
        let (name, options) =
            (&fixture.name, LoadOptions { poison: true, ..LoadOptions::new(fixture.tokens.len()) });
        // Further forms differ only in weight types, which other fixtures cover, and cost a GPU new kernels.
        for device in devices(name).iter().filter(|device| form < 2 || device.info().backend == "cpu") {
            let info = device.info();
            let mut executor = device.load(&fixture.plan, &options, &|_, _| ()).unwrap();
            let [prefill, decode] = fixture.errors(&mut *executor);
            let line =
                format!("{name} on {info}, {}: prefill {prefill:.4}, decode {decode:.4}", info.kernels);
            println!("{line}");
            if prefill.max(decode) > fixture.tolerance() {
                failures.push(line);
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

/// Only the cache is rounded, to f16. Any rounding to bf16 would leave several times this error.
#[test]
fn the_cpu_runs_a_mixture_of_float_experts_almost_exactly() {
    let fixture = &Fixture::open(&crate::fixtures().join("families/granite-moe.expected.safetensors"))[0];
    let error = |cpu: Cpu, cache| {
        let options = LoadOptions { cache, ..LoadOptions::new(fixture.tokens.len()) };
        let mut executor = cpu.load(&fixture.plan, &options, &|_, _| ()).unwrap();
        fixture.errors(&mut *executor).into_iter().fold(0.0, f64::max)
    };
    let cpu = || Cpu::new(Some(1));
    assert!(error(cpu(), CacheFormat::Auto) < 0.0004);
    assert!(error(cpu(), CacheFormat::Bf16) > 0.0004);
    // Kernels that are asked for by name are used.
    for isa in Isa::available() {
        assert_eq!(error(cpu().with_isa(isa), CacheFormat::Auto) > 0.0004, isa == Isa::Avx512Bf16, "{isa}");
    }
}
