//! From a model's name to a running engine.

use crate::{DeviceChoice, Draft, Error, Model, Options, open_device, tuning_store};
use fulmar_core::{Device, Drafter, Executor, Layout, LoadOptions, probe::Choices};
use fulmar_engine::{Engine, EngineError, Settings, draft::DraftModel, lower_with};
use fulmar_models::{Download, Format};
use fulmar_runtime::Drafting;
use fulmar_text::Tokenizer;
use std::{panic::resume_unwind, thread};

/// Loads a Hugging Face id, a folder, a `.gguf` or `.calm` file, or `synthetic:PRESET`.
pub fn load(model: &str, options: &Options) -> Result<Model, Error> {
    Loader::new(&|_| ()).load(model, options)
}

/// Loads models like [`load`], while reporting progress and sharing one opened device between them.
pub struct Loader<'a> {
    report: &'a (dyn Fn(Loading) + Sync),
    device: Option<(DeviceKey, Box<dyn Device>)>,
    /// That device's tuning profile, once it has been read.
    choices: Option<Choices>,
    /// Whether to use what `fulmar tune` has found for the device.
    pub tuned: bool,
}

type DeviceKey = (DeviceChoice, Option<usize>);

/// Progress, in bytes. It may be reported from any thread.
#[derive(Clone, Copy, Debug)]
pub enum Loading<'a> {
    Download {
        file: &'a str,
        done: u64,
        total: u64,
    },
    Weights {
        done: u64,
        total: u64,
    },
    /// Something to tell the user.
    Note(&'a str),
}

/// A model on a device, with no engine yet.
struct Placed {
    executor: Box<dyn Executor>,
    settings: Settings,
    tokenizer: Tokenizer,
    bytes_per_step: u64,
}

impl<'a> Loader<'a> {
    pub fn new(report: &'a (dyn Fn(Loading) + Sync)) -> Self {
        Self { report, device: None, choices: None, tuned: true }
    }

    /// The device that these options choose.
    pub fn device(&mut self, options: &Options) -> Result<&dyn Device, Error> {
        let key = (options.device, options.threads);
        let device = match self.device.take() {
            Some((opened, device)) if opened == key => device,
            _ => {
                self.choices = None;
                let mut notes = Vec::new();
                let device = open_device(options.device, options.threads, &mut notes);
                notes.iter().for_each(|note| (self.report)(Loading::Note(note)));
                device?
            }
        };
        Ok(&*self.device.insert((key, device)).1)
    }

    /// What `fulmar tune` has found for that device, if it is to be used.
    #[doc(hidden)]
    pub fn choices(&mut self, options: &Options) -> Result<Choices, Error> {
        self.device(options)?;
        let Some((_, device)) = self.device.as_ref().filter(|_| self.tuned) else {
            return Ok(Choices::new());
        };
        let read = || {
            let saved = tuning_store(&**device)?.read();
            saved.map_err(|note| (self.report)(Loading::Note(&note))).ok()
        };
        Ok(self.choices.get_or_insert_with(|| read().unwrap_or_default()).clone())
    }

    /// Finds or downloads a model's files and checks them, without reading its weights.
    pub fn read(&self, model: &str, options: &Options) -> Result<fulmar_models::Model, Error> {
        let options = fulmar_models::Options { context: options.context, quantize: options.quantize };
        Ok(fulmar_models::load(model, &options, &|download| self.downloading(download))?)
    }

    fn downloading(&self, Download { file, done, total }: Download) {
        (self.report)(Loading::Download { file, done, total });
    }

    fn read_draft(
        &self,
        name: &str,
        target: &fulmar_models::Model,
        options: &Options,
    ) -> Result<fulmar_models::Draft, Error> {
        let options = fulmar_models::Options { context: options.context, quantize: options.draft_quantize };
        let quantised = matches!(target.description.head.layout, Layout::Quant(_));
        let usual = Some(if quantised { Format::Q4_K_M } else { Format::Q8_0 });
        let progress = |download: Download| self.downloading(download);
        Ok(fulmar_models::load_draft(name, &target.description, &options, usual, &progress)?)
    }

    pub fn load(&mut self, model: &str, options: &Options) -> Result<Model, Error> {
        options.check_draft()?;
        let files = self.read(model, options)?;
        let context = options.context_within(&files)?.unwrap_or(files.description.context);
        // The draft model goes first, so that the main one sizes its cache by what is left.
        let (mut draft, mut drafter) = (None, files.drafter.clone().filter(|_| options.draft == Draft::Auto));
        if let Draft::Model(name) = &options.draft {
            match self.read_draft(name, &files, options)? {
                fulmar_models::Draft::Model(small) => {
                    // Memory that deferred weights will take still looks free.
                    let options = Options { defer: false, ..options.clone() };
                    draft = Some((name, self.place(&small, None, context, &options)?))
                }
                fulmar_models::Draft::Drafter(own) => drafter = Some(own),
            }
        }
        if let (Some(Drafter::Block(block)), Some(length)) = (&drafter, options.draft_length)
            && length >= block.rows
        {
            return Err(Error::DraftLength { length, most: block.rows - 1 });
        }
        let Placed { executor, mut settings, tokenizer, bytes_per_step } =
            self.place(&files, drafter.as_ref(), context, options)?;
        settings.guesses = options.draft_length;

        let fits = settings.longest_context(&executor.capacity());
        if options.context.is_none() && (1..context).contains(&fits) {
            settings.context = fits;
            (self.report)(Loading::Note(&format!("memory limits the context to {fits} of {context} tokens")));
        }
        let drafting = match draft {
            Some((name, draft)) if !same_vocabulary(&tokenizer, &draft.tokenizer) => {
                return Err(Error::DifferentVocabularies(files.name, name.clone()));
            }
            Some((_, draft)) => {
                let settings = Settings { context: settings.context, ..draft.settings };
                Drafting::Model(DraftModel::new(draft.executor, settings)?)
            }
            None if options.draft == Draft::Off => Drafting::Off,
            None => Drafting::Ngram,
        };
        let mut model = Model::new(files.name, Engine::new(executor, settings)?, tokenizer);
        (model.device, model.defaults) = (self.device(options)?.info(), files.generation);
        (model.drafting, model.bytes_per_step) = (drafting, bytes_per_step);
        Ok(model)
    }

    /// Loads the weights, while another thread parses the tokenizer.
    fn place(
        &mut self,
        files: &fulmar_models::Model,
        drafter: Option<&Drafter>,
        context: usize,
        options: &Options,
    ) -> Result<Placed, Error> {
        let source = files.tokenizer.as_ref().filter(|_| !options.tokens_only);
        if source.is_none() && !options.tokens_only && !files.name.starts_with("synthetic:") {
            return Err(Error::NoTokenizer(files.name.clone()));
        }
        let (plan, report) = (lower_with(&files.description, drafter), self.report);
        let mut settings = Settings::new(&plan, context);
        settings.prefix_cache = options.prefix_cache.unwrap_or(settings.prefix_cache);
        settings.cache_bytes = options.cache_bytes.unwrap_or(settings.cache_bytes);
        thread::scope(|scope| {
            let numbered = || Ok(Tokenizer::numbered(plan.vocabulary()));
            let read = if options.defer { Tokenizer::deferred } else { Tokenizer::new };
            let parse = move || source.map_or_else(numbered, read);
            let tokenizer =
                thread::Builder::new().spawn_scoped(scope, parse).map_err(|_| EngineError::NoThread)?;
            let load = LoadOptions {
                cache: options.kv_cache,
                choices: self.choices(options)?,
                defer: options.defer,
                ..LoadOptions::new(context)
            };
            let progress = |done, total| report(Loading::Weights { done, total });
            let executor = self.device(options)?.load(&plan, &load, &progress)?;
            let tokenizer = tokenizer.join().unwrap_or_else(|panic| resume_unwind(panic))?;
            Ok(Placed { executor, settings, tokenizer, bytes_per_step: plan.bytes_per_token() })
        })
    }
}

/// Whether ids mean the same to both. Releases of one family differ in their control tokens and in
/// padding, so those are not compared.
pub(crate) fn same_vocabulary(a: &Tokenizer, b: &Tokenizer) -> bool {
    let mut ids = (0..a.len().min(b.len()) as u32).filter(|&id| !a.is_control(id) && !b.is_control(id));
    ids.all(|id| a.token_bytes(id) == b.token_bytes(id))
}
