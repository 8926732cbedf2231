//! A model on a device with no engine, for commands that run their own steps.

use super::{Outcome, progress::Progress};
use fulmar::{Device, Loading, Options};
use fulmar_bench::tune::CONTEXT;
use fulmar_core::{Executor, LoadOptions, Plan, probe::Choices};

pub struct Placed {
    pub plan: Plan,
    pub executor: Box<dyn Executor>,
}

impl Placed {
    /// Without a context in the options, it takes the tuner's.
    pub fn new(
        device: &dyn Device,
        files: &fulmar_models::Model,
        options: &Options,
        choices: Choices,
    ) -> Outcome<Self> {
        let context = options.context_within(files)?.unwrap_or(CONTEXT);
        let (plan, bar) = (fulmar_engine::lower(&files.description), Progress::default());
        let load = LoadOptions { cache: options.kv_cache, choices, ..LoadOptions::new(context) };
        let executor =
            device.load(&plan, &load, &|done, total| bar.loading(Loading::Weights { done, total }))?;
        Ok(Self { plan, executor })
    }
}
