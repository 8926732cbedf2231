//! `fulmar bench --profile`: the cases' steps, operation by operation.

use super::{Bench, announce, percent};
use crate::cli::{Failure, Outcome, options::with_loader, placed::Placed, terminal::print_line};
use fulmar::{Draft, Options, SamplingOptions};
use fulmar_bench::{Breakdown, Case, Figures, Profiler, Setup, figure};
use fulmar_core::{Phase, probe::Load};

pub fn run(bench: &Bench, cases: &[Case], files: &fulmar_models::Model, options: &Options) -> Outcome {
    if options.draft != Draft::Off || bench.sampling.options()? != SamplingOptions::default() {
        let message =
            "`--profile` times greedy steps without drafts; leave out `--draft` and sampling options";
        return Err(Failure::Usage(message.into()));
    }
    with_loader(|loader| {
        let (choices, kernels) = (bench.side.choices(loader)?, bench.side.kernels(loader)?);
        let device = loader.device(options)?;
        let (info, bandwidth) = (device.info(), device.bandwidth()?);
        let mut setup = Setup::on(&info, &files.name, bench.side.spelled());
        (setup.kernels, setup.bandwidth_gb_per_sec) = (kernels, Some(bandwidth / 1e9));
        let Placed { plan, mut executor } = Placed::new(device, files, options, choices)?;
        announce(&setup);

        let mut profiler =
            Profiler::new(&plan, &mut *executor, options.kv_cache, bandwidth).map_err(Failure::of)?;
        let mut results = Vec::new();
        for load in loads(cases) {
            let result = profiler.run(load, bench.repeats()).map_err(Failure::of)?;
            if !bench.json {
                print_line(table(&result))?;
            }
            results.push(result);
        }
        if !bench.json {
            return Ok(());
        }
        print_line(serde_json::json!({
            "model": setup.model,
            "device": setup.device,
            "kernels": setup.kernels,
            "bandwidth_gb_per_sec": setup.bandwidth_gb_per_sec,
            "results": results,
        }))
    })
}

/// Each case's first step of prefill and of decoding.
fn loads(cases: &[Case]) -> Vec<Load> {
    let mut loads = Vec::new();
    for &Case { prompt, generate, depth, batch } in cases {
        let prefill = (prompt > 0).then_some(Load { phase: Phase::Prefill, rows: prompt, depth });
        let decode =
            (generate > 0).then_some(Load { phase: Phase::Decode, rows: batch, depth: depth + prompt });
        for load in prefill.into_iter().chain(decode) {
            if !loads.contains(&load) {
                loads.push(load);
            }
        }
    }
    loads
}

fn table(Breakdown { shape, step, tokens_per_sec, operations }: &Breakdown) -> String {
    let row = |name: &str, cells: [String; 7]| {
        format!("{name:<17}{}\n", cells.map(|cell| format!("{cell:>9}")).concat())
    };
    let line = |name, calls: String, share, own: &Figures| {
        let (time, bytes) =
            (format!("{:.3}", 1e3 * own.time_sec), Some(own.bytes as f64 / 1e6).filter(|&mb| mb > 0.0));
        let rates = [figure(own.gb_per_sec), percent(own.bandwidth_share), figure(own.tflops)];
        let [rate, limit, tflops] = rates;
        row(name, [calls, time, percent(share), figure(bytes), rate, limit, tflops])
    };
    let mut text = format!("{shape}: {} tokens/s\n", figure(Some(*tokens_per_sec)));
    text +=
        &row("operation", ["calls", "ms", "of time", "MB", "GB/s", "of limit", "TFLOP/s"].map(String::from));
    for own in operations {
        let calls: usize = own.kernels.iter().map(|kernel| kernel.calls).sum();
        text += &line(own.name, calls.to_string(), Some(own.time_share), &own.figures);
    }
    text + &line("whole step", "-".into(), None, step)
}
