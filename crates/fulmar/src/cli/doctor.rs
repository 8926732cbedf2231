//! `fulmar doctor`: what each device is, whether its kernels are right, and how fast its memory is.

use super::{
    Failure, Outcome,
    options::DeviceArgs,
    terminal::{note, print_line},
};
use clap::ValueEnum;
use fulmar::{DeviceChoice, Draft, Format, Loader, Loading, Options, Sampling};
use fulmar_bench::{Case, Timer};
use fulmar_core::check;
use serde::Serialize;

#[derive(clap::Args)]
#[command(mut_arg("device", |arg| arg.help("The device to examine; auto examines all")))]
pub struct Doctor {
    #[command(flatten)]
    device: DeviceArgs,
    /// Check every weight layout, shape and kind of attention, and time a small model, which takes minutes
    #[arg(long)]
    full: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    backend: String,
    #[serde(flatten)]
    state: State,
}

#[derive(Serialize)]
#[serde(untagged)]
enum State {
    Unavailable { unavailable: String },
    Found(Found),
}

#[derive(Serialize)]
struct Found {
    name: String,
    kernels: String,
    software: bool,
    checks: usize,
    failures: Vec<String>,
    bandwidth_gb_per_sec: Option<f64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    speeds: Vec<Speed>,
}

#[derive(Serialize)]
struct Speed {
    weights: &'static str,
    prefill_tokens_per_sec: f64,
    decode_tokens_per_sec: f64,
}

const TIMED: &str = "synthetic:qwen3-0.6b";
const CASE: Case = Case { prompt: 512, generate: 64, depth: 0, batch: 1 };

impl Doctor {
    pub fn run(self) -> Outcome {
        let choices = match self.device.device {
            DeviceChoice::Auto if cfg!(target_os = "macos") => vec![DeviceChoice::Metal, DeviceChoice::Cpu],
            DeviceChoice::Auto => vec![DeviceChoice::Cuda, DeviceChoice::Vulkan, DeviceChoice::Cpu],
            named => vec![named],
        };
        let (version, os, architecture) =
            (env!("CARGO_PKG_VERSION"), std::env::consts::OS, std::env::consts::ARCH);
        if !self.json {
            print_line(format!("fulmar {version} on {os}, {architecture}"))?;
        }
        let mut reports = Vec::new();
        for choice in choices {
            let state = match self.examine(choice) {
                Ok(found) => State::Found(found),
                Err(error) if choice == self.device.device => return Err(error.into()),
                Err(error) => State::Unavailable { unavailable: error.to_string() },
            };
            let backend = choice.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default();
            let report = Report { backend, state };
            if !self.json {
                print_line(report.lines().join("\n        "))?;
            }
            reports.push(report);
        }
        if self.json {
            print_line(
                serde_json::json!({ "version": version, "os": os, "architecture": architecture, "devices": reports }),
            )?;
        }
        match reports
            .iter()
            .find(|report| matches!(&report.state, State::Found(found) if !found.failures.is_empty()))
        {
            Some(Report { backend, .. }) => Err(Failure::Error(format!(
                "{backend} failed its checks; choose another `--device`, and please report this output"
            ))),
            None => Ok(()),
        }
    }

    fn examine(&self, choice: DeviceChoice) -> Result<Found, fulmar::Error> {
        let options = Options {
            device: choice,
            threads: self.device.threads,
            context: Some(CASE.length()),
            ..Draft::Off.into()
        };
        let mut loader = Loader::new(&|loading| {
            if let Loading::Note(text) = loading {
                note(format_args!("note: {text}"));
            }
        });
        let device = loader.device(&options)?;
        let cases = if self.full { check::all() } else { check::quick() };
        let (checks, mut failures) = (cases.len(), check::failures(device, cases));
        let bandwidth = device.bandwidth().map_err(|error| failures.push(format!("bandwidth: {error}")));
        let fulmar::DeviceInfo { name, kernels, software, .. } = device.info();
        let timed =
            [("bf16", None), ("q4_k_m", Some(Format::Q4_K_M))].into_iter().filter(|_| self.full && !software);
        let time = |(weights, quantize)| {
            speed(&mut loader, weights, &Options { quantize, ..options.clone() })
                .map_err(|error| failures.push(format!("{TIMED} in {weights}: {error}")))
                .ok()
        };
        Ok(Found {
            speeds: timed.filter_map(time).collect(),
            name,
            kernels,
            software,
            checks,
            failures,
            bandwidth_gb_per_sec: bandwidth.ok().map(|b| b / 1e9),
        })
    }
}

fn speed(
    loader: &mut Loader,
    weights: &'static str,
    options: &Options,
) -> Result<Speed, Box<dyn std::error::Error>> {
    let model = loader.load(TIMED, options)?;
    let timings = Timer::new(&model, Sampling::default(), f64::NAN).measure(CASE, 3)?.timings;
    let [prefill_tokens_per_sec, decode_tokens_per_sec] =
        [timings.prefill_tokens_per_sec, timings.decode_tokens_per_sec].map(Option::unwrap_or_default);
    Ok(Speed { weights, prefill_tokens_per_sec, decode_tokens_per_sec })
}

impl Report {
    fn lines(&self) -> Vec<String> {
        let found = match &self.state {
            State::Unavailable { unavailable } => {
                return vec![format!("{:7} unavailable: {unavailable}", self.backend)];
            }
            State::Found(found) => found,
        };
        let software =
            if found.software { " (a software rasteriser, which `--device auto` skips)" } else { "" };
        let mut lines = vec![
            format!("{:7} {}{software}", self.backend, found.name),
            format!("kernels: {}", found.kernels),
        ];
        lines.extend(found.failures.iter().map(|failure| format!("FAILED {failure}")));
        lines.extend(found.failures.is_empty().then(|| format!("checks: all {} passed", found.checks)));
        lines.extend(found.bandwidth_gb_per_sec.map(|bandwidth| format!("bandwidth: {bandwidth:.1} GB/s")));
        lines.extend(found.speeds.iter().map(|speed| {
            let Speed { weights, prefill_tokens_per_sec: prefill, decode_tokens_per_sec: decode } = speed;
            format!("{TIMED} in {weights}: reads {prefill:.0} tokens/s, writes {decode:.1}")
        }));
        lines
    }
}
