//! Finds a model, reads its files and describes it.
//!
//! [`load`] takes a Hugging Face id, a folder, a `.gguf` or `.calm` file or a `synthetic:` preset.
//! It maps the files and checks every shape, but reads no weights: a back end pulls those row by row.
//! [`load_draft`] also takes DFlash checkpoints.
//!
//! ```
//! use fulmar_models::{Format, Options};
//!
//! let options = Options { quantize: Some(Format::Q8_0), ..Options::default() };
//! let model = fulmar_models::load("synthetic:qwen3-0.6b", &options, &|_| {})?;
//! assert_eq!(model.description.blocks.len(), 28);
//! # Ok::<(), fulmar_models::Error>(())
//! ```

mod calm;
mod checkpoint;
mod config;
mod error;
mod families;
mod files;
mod generation;
mod gguf;
mod hub;
mod names;
mod quantize;
mod rearrange;
mod rope;
mod safetensors;
mod spec;
mod synthetic;
mod tensors;
mod weights;

pub use error::{Error, ErrorKind};
pub use files::replace_file;
pub use generation::Generation;
pub use gguf::convert;
pub use hub::Download;
pub use quantize::Format;

use config::Config;
use fulmar_core::{Description, Drafter};
use fulmar_text::TokenizerSource;
use quantize::Swap;
use spec::Spec;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The longest sequence that will run, if less than the model's own limit. LongRoPE models rotate
    /// differently in short contexts; others ignore it.
    pub context: Option<usize>,
    pub quantize: Option<Format>,
}

#[derive(Clone, Debug)]
pub struct Model {
    /// The hub id as it was given, or the name of the folder or file.
    pub name: String,
    pub description: Description,
    /// The multi-token head that came with the weights.
    pub drafter: Option<Drafter>,
    /// `None` for a synthetic model, and for files that come without one.
    pub tokenizer: Option<TokenizerSource>,
    pub generation: Generation,
    origin: families::Origin,
}

/// What guesses another model's tokens.
#[derive(Clone, Debug)]
pub enum Draft {
    Model(Box<Model>),
    Drafter(Drafter),
}

/// Loads the model that `spec` names, downloading whatever the hub cache lacks.
pub fn load(spec: &str, options: &Options, progress: &dyn Fn(Download)) -> Result<Model, Error> {
    match find(spec, None, progress)? {
        Found::Synthetic(preset) => synthetic::load(preset, options),
        Found::Files { path, id } => load_files(&path, id, options),
    }
}

/// As [`load`], but `spec` may also name a DFlash drafter, which must have been made for `target`. Such a
/// drafter is quantised to `usual` unless the options say otherwise.
pub fn load_draft(
    spec: &str,
    target: &Description,
    options: &Options,
    usual: Option<Format>,
    progress: &dyn Fn(Download),
) -> Result<Draft, Error> {
    let own = Options { quantize: options.quantize.or(usual), ..*options };
    let model = match find(spec, Some(target), progress)? {
        Found::Synthetic(preset) => match synthetic::load_drafter(preset, target, &own)? {
            Some(drafter) => return Ok(Draft::Drafter(drafter)),
            None => synthetic::load(preset, options)?,
        },
        Found::Files { path, id } => match checkpoint::load_drafter(&path, target, &own)? {
            Some(mut drafter) => {
                Swap::new(own.quantize, &quantize::rounded).drafter(&mut drafter);
                return Ok(Draft::Drafter(drafter));
            }
            None => load_files(&path, id, options)?,
        },
    };
    Ok(Draft::Model(Box::new(model)))
}

enum Found<'a> {
    Synthetic(&'a str),
    Files { path: PathBuf, id: Option<&'a str> },
}

fn find<'a>(
    spec: &'a str,
    target: Option<&Description>,
    progress: &dyn Fn(Download),
) -> Result<Found<'a>, Error> {
    Ok(match Spec::parse(spec)? {
        Spec::Synthetic(preset) => Found::Synthetic(preset),
        Spec::Local(path) => Found::Files { path: path.into(), id: None },
        Spec::Hub(id) => {
            Found::Files { path: hub::Hub::from_environment()?.fetch(&id, target, progress)?, id: Some(spec) }
        }
    })
}

fn load_files(path: &Path, id: Option<&str>, options: &Options) -> Result<Model, Error> {
    let mut model = open(path, options)?;
    Swap::new(options.quantize, &quantize::rounded).model(&mut model);
    Ok(Model { name: id.map_or(model.name, Into::into), ..model })
}

fn open(path: &Path, options: &Options) -> Result<Model, Error> {
    if path.is_dir() {
        return checkpoint::load(path, options);
    }
    // Contents come first, because other tools keep GGUF files under names of their own.
    let contents = files::map(path)?;
    let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
    if contents.starts_with(gguf::MAGIC) || ending == "gguf" {
        gguf::load(path, options)
    } else if contents.get(8..10) == Some(b"{\"") || ending == "calm" {
        calm::load(path, options)
    } else {
        let cause = format!("{} is neither a GGUF nor a calm file", path.display());
        Err(Error::new(ErrorKind::Unsupported, cause, "give one of those, or a model's folder"))
    }
}

impl Model {
    /// A model with no tokenizer or generation defaults yet, named after `path`.
    fn new(
        path: &Path,
        config: &Config,
        weights: &dyn weights::Weights,
        options: &Options,
    ) -> Result<Self, Error> {
        let (description, drafter, origin) = families::describe(config, weights, options.context)?;
        // `.` and `..` have no name of their own.
        let named = path.file_name().map_or_else(|| path.canonicalize().unwrap_or(path.into()), Into::into);
        let name = named.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned();
        Ok(Self { name, description, drafter, tokenizer: None, generation: Generation::default(), origin })
    }
}
