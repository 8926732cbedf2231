//! One side of a benchmark: a model with its options, a server, or saved results.

use crate::cli::{
    Failure, Outcome, input,
    options::{DraftArgs, ModelArgs},
};
use clap::Parser;
use fulmar::{Draft, Loader, Model, Options, SamplingOptions, attention::Variant};
use fulmar_bench::{
    BenchError, Scenario, Setup, Subject, Suite, Work,
    subjects::{Attention, Layer, Local, Remote},
};
use fulmar_core::probe::Choices;
use fulmar_engine::lower;
use std::time::Instant;

#[derive(clap::Args)]
pub struct SideArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    draft: DraftArgs,
    /// Ignore what `fulmar tune` has found
    #[arg(long)]
    untuned: bool,
    /// The model to ask for when MODEL is a server's address [default: the first that it lists]
    #[arg(long, value_name = "NAME", help_heading = "Suites")]
    server_model: Option<String>,
    /// That server's key
    #[arg(long, value_name = "KEY", help_heading = "Suites")]
    api_key: Option<String>,
    /// Take this much off the measured rates, to learn whether a comparison would notice
    #[arg(long, value_name = "PERCENT", help_heading = "Suites", value_parser = clap::value_parser!(u8).range(1..100))]
    handicap: Option<u8>,
}

#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
struct Against {
    #[command(flatten)]
    side: SideArgs,
}

pub enum Side<'a> {
    Live(Box<dyn Subject + 'a>),
    Saved(Box<Suite>),
}

#[derive(PartialEq)]
enum Kind {
    Model,
    Server,
    Saved,
}

impl SideArgs {
    /// Reads what follows `--against`.
    pub fn against(words: &[String]) -> Outcome<Self> {
        Against::try_parse_from(words).map(|against| against.side).map_err(|error| {
            let error = error.to_string();
            let cause =
                error.lines().next().unwrap_or_default().trim_start_matches("error: ").trim_end_matches(':');
            Failure::Usage(format!(
                "{cause} after `--against`; put that last, followed by a MODEL and its options"
            ))
        })
    }

    fn kind(&self) -> Kind {
        match self.model.model.to_lowercase() {
            name if name.starts_with("http://") || name.starts_with("https://") => Kind::Server,
            name if name.ends_with(".json") => Kind::Saved,
            _ => Kind::Model,
        }
    }

    pub fn options(&self) -> Options {
        self.model.options(self.draft.or(Draft::Off))
    }

    pub fn spelled(&self) -> String {
        format!("{} {}", self.model.spelled(), self.draft.spelled())
    }

    pub fn choices(&self, loader: &mut Loader) -> Outcome<Choices> {
        loader.tuned = !self.untuned;
        Ok(loader.choices(&self.options())?)
    }

    /// The device's kernels, and whether a tuning profile has a say in them.
    pub fn kernels(&self, loader: &mut Loader) -> Outcome<String> {
        let tuned = if self.choices(loader)?.is_empty() { "" } else { ", tuning profile" };
        Ok(loader.device(&self.options())?.info().kernels + tuned)
    }

    pub fn load(&self, loader: &mut Loader, options: &Options) -> Outcome<Model> {
        // This also tells the loader whether to use the profile.
        let kernels = self.kernels(loader)?;
        let mut model = loader.load(&self.model.model, options)?;
        model.device.kernels = kernels;
        Ok(model)
    }

    pub fn needs_a_mode(&self) -> bool {
        self.kind() != Kind::Model
            || self.server_model.is_some()
            || self.api_key.is_some()
            || self.handicap.is_some()
    }

    /// Refuses options that this kind of side would ignore.
    pub fn check(&self) -> Outcome {
        let (kind, name) = (self.kind(), &self.model.model);
        let unused = if kind != Kind::Model
            && (self.untuned || self.options() != (Options { draft: Draft::Off, ..Options::default() }))
        {
            "options for loading a model"
        } else if kind != Kind::Server && (self.server_model.is_some() || self.api_key.is_some()) {
            "`--server-model` or `--api-key`"
        } else if kind == Kind::Saved && self.handicap.is_some() {
            "`--handicap`"
        } else {
            return Ok(());
        };
        Err(Failure::Usage(format!("{name} cannot take {unused}; leave them out")))
    }

    pub fn saved(&self) -> Outcome<Option<Suite>> {
        let name = &self.model.model;
        let invalid = |cause| {
            Failure::Error(format!(
                "{name} is not a suite's results ({cause}); use the JSON of `--mode quick` or `full`"
            ))
        };
        (self.kind() == Kind::Saved)
            .then(|| Suite::parse(&input::read(name.as_ref())?).map_err(invalid))
            .transpose()
    }

    pub fn open(
        &self,
        loader: &mut Loader,
        scenarios: &[Scenario],
        sampling: SamplingOptions,
    ) -> Outcome<Side<'static>> {
        let (name, handicap_pct) = (&self.model.model, self.handicap.unwrap_or(0).into());
        if let Some(suite) = self.saved()? {
            return Ok(Side::Saved(Box::new(suite)));
        }
        if self.kind() == Kind::Server {
            let remote = Remote::connect(name, self.server_model.clone(), self.api_key.clone(), sampling);
            let mut remote = remote.map_err(Failure::of)?;
            remote.setup.handicap_pct = handicap_pct;
            return Ok(Side::Live(Box::new(remote)));
        }
        let tokens_only = !scenarios.iter().any(|scenario| matches!(scenario.work, Work::Chat { .. }));
        let options = Options { tokens_only, ..self.options() };
        let plan = lower(&loader.read(name, &options)?.description);
        let (choices, device) = (self.choices(loader)?, loader.device(&options)?);
        // Measured while memory is still free.
        let bandwidth_gb_per_sec = Some(device.bandwidth()? / 1e9);
        let layer = match scenarios.iter().any(|scenario| matches!(scenario.work, Work::Layer { .. })) {
            true => Layer::load(device, &plan, options.kv_cache, choices),
            false => Err(BenchError::Skipped("no layer was loaded".into())),
        };
        let started = Instant::now();
        let model = self.load(loader, &options)?;
        let load_time_sec = Some(started.elapsed().as_secs_f64());
        let setup = Setup::on(&model.device, &model.name, self.spelled());
        let setup = Setup { bandwidth_gb_per_sec, load_time_sec, handicap_pct, ..setup };
        Ok(Side::Live(Box::new(Local { model, layer, sampling, setup })))
    }

    /// Plain and fused attention on this side's device, with its model's heads.
    pub fn attention<'a>(&self, loader: &'a mut Loader) -> Outcome<Vec<Side<'a>>> {
        let options = self.options();
        let Options { device, threads, .. } = options;
        if self.needs_a_mode()
            || self.untuned
            || options != (Options { device, threads, draft: Draft::Off, ..Options::default() })
        {
            let message = "attention alone takes only a model, `--device` and `--threads`; name a baseline with `--against`";
            return Err(Failure::Usage(message.into()));
        }
        let files = loader.read(&self.model.model, &options)?;
        let plan = lower(&files.description);
        let attend = plan.attends().next();
        let attend =
            attend.ok_or(Failure::of("this model has no attention; name a baseline with `--against`"))?;
        let device = loader.device(&options)?;
        let open = |variant| Attention::new(device, &files.name, &attend.heads, variant).map_err(Failure::of);
        [Variant::Plain, Variant::Fused]
            .into_iter()
            .map(|variant| Ok(Side::Live(Box::new(open(variant)?))))
            .collect()
    }
}

impl Side<'_> {
    pub fn setup(&self) -> Setup {
        match self {
            Self::Live(subject) => subject.setup(),
            Self::Saved(suite) => suite.setup.clone(),
        }
    }
}
