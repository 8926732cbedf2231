//! MLX's quantised matrices, and gpt-oss's MXFP4 experts, which have the same bytes under other names.
//!
//! `weight` holds a row's codes end to end, lowest bit first, as `u32` words. `scales` and `biases` have
//! one entry per group. Affine weights are `code * scale + bias`; MXFP4 has exponent bytes as scales.

use crate::{
    config::Config,
    error::Result,
    tensors::{Tensor, Tensors},
    weights::{Rows, eight_codes, flatten, mxfp4_scale},
};
use fulmar_core::{Layout, Matrix, Quant, Row, Scale, Source};
use safetensors::Dtype;
use std::ops::Range;

pub(super) struct Settings {
    default: Scheme,
    /// Also holds, under a module's name, that module's own scheme.
    all: Config,
}

#[derive(Clone, Copy)]
enum Scheme {
    Affine { bits: u8, group: usize },
    Mxfp4,
}

impl Settings {
    /// `rename` gives a module the name that its tensors are filed under.
    pub fn read(mut all: Config, rename: impl Fn(&str) -> String) -> Result<Self> {
        let rename = |(module, value)| (rename(&format!("{module}.weight")).replace(".weight", ""), value);
        all.values = std::mem::take(&mut all.values).into_iter().map(rename).collect();
        Ok(Self { default: Scheme::read(&all)?, all })
    }

    /// `None` for a module that was left as floats.
    pub fn matrix(&self, tensors: &Tensors, module: &str, shape: &[usize]) -> Result<Option<Matrix>> {
        if !tensors.contains(&format!("{module}.scales")) {
            return Ok(None);
        }
        let (rows, cols) = flatten(shape);
        let part = |name, last| part(tensors, module, name, shape, &[last]);
        let (quant, scales, biases) = match self.scheme(module)? {
            Scheme::Affine { bits, group } => {
                let groups = cols.div_ceil(group);
                let (scales, biases) = (part("scales", groups)?, part("biases", groups)?);
                if biases.element != scales.element {
                    return Err(biases.wrong_type());
                }
                (Quant::affine(bits, group, scales.float()?), scales.bytes.clone(), biases.bytes.clone())
            }
            Scheme::Mxfp4 => {
                (Quant::MXFP4, part("scales", cols.div_ceil(32))?.raw(Dtype::U8)?, Vec::new().into())
            }
        };
        if !cols.is_multiple_of(quant.group) {
            return Err(self
                .all
                .invalid("group_size", format!("it does not divide {module}'s {cols} columns")));
        }
        let codes = part("weight", cols * quant.code.bits() / 32)?.raw(Dtype::U32)?;
        let [codes, scales, biases] = [codes, scales, biases].map(|bytes| Rows::new(bytes, rows));
        Ok(Some(Matrix::new(rows, cols, Layout::Quant(quant), Packed { quant, codes, scales, biases })))
    }

    fn scheme(&self, module: &str) -> Result<Scheme> {
        let own = self.all.values.get(module).filter(|value| value.is_object());
        own.map_or(Ok(self.default), |value| Scheme::read(&Config::new(&self.all.file, value.clone())))
    }
}

/// `None` for a module that was left as floats.
pub(super) fn mxfp4_blocks(tensors: &Tensors, module: &str, shape: &[usize]) -> Result<Option<Matrix>> {
    let (quant, (rows, cols)) = (Quant::MXFP4, flatten(shape));
    if !tensors.contains(&format!("{module}.blocks")) || !cols.is_multiple_of(quant.group) {
        return Ok(None);
    }
    let bytes = |name, last: &[usize]| part(tensors, module, name, shape, last)?.raw(Dtype::U8);
    let stored = [bytes("blocks", &[cols / 32, 16])?, bytes("scales", &[cols / 32])?, Vec::new().into()];
    let [codes, scales, biases] = stored.map(|bytes| Rows::new(bytes, rows));
    Ok(Some(Matrix::new(rows, cols, Layout::Quant(quant), Packed { quant, codes, scales, biases })))
}

/// One of a module's tensors, whose shape has `last` in place of the matrix's columns.
fn part<'a>(
    tensors: &'a Tensors,
    module: &str,
    name: &str,
    shape: &[usize],
    last: &[usize],
) -> Result<&'a Tensor> {
    tensors.shaped(&format!("{module}.{name}"), &[&shape[..shape.len() - 1], last].concat())
}

impl Scheme {
    fn read(settings: &Config) -> Result<Self> {
        let mode = settings.get::<String>("mode")?;
        let (bits, group) = (settings.get("bits")?, settings.count("group_size", 1 << 20)?);
        match mode.as_deref() {
            None | Some("affine") => match (bits.unwrap_or(4), group.unwrap_or(64)) {
                (bits @ (2..=6 | 8), group) if group.is_multiple_of(32) => Ok(Self::Affine { bits, group }),
                (2..=6 | 8, _) => Err(settings.refuse("group_size", "choose groups of 32, 64 or 128")),
                _ => Err(settings.refuse("bits", "choose 2, 3, 4, 5, 6 or 8 bits")),
            },
            Some("mxfp4") => Ok(Self::Mxfp4),
            Some(_) => Err(settings.refuse("mode", "choose an affine or mxfp4 quantisation")),
        }
    }
}

struct Packed {
    quant: Quant,
    codes: Rows,
    scales: Rows,
    biases: Rows,
}

impl Source for Packed {
    fn read(&self, row: usize, out: &mut Row) {
        let unpack = match self.quant.code.bits() {
            2 => unpack::<2>,
            3 => unpack::<3>,
            4 => unpack::<4>,
            5 => unpack::<5>,
            6 => unpack::<6>,
            _ => unpack::<8>,
        };
        unpack(&self.codes[row], &mut out.codes);
        if let Scale::Float(float) = self.quant.scale {
            float.decode(&self.scales[row], &mut out.scales);
            float.decode(&self.biases[row], &mut out.offsets);
        } else {
            out.scales
                .iter_mut()
                .zip(&self.scales[row])
                .for_each(|(scale, &byte)| *scale = mxfp4_scale(byte));
        }
    }

    fn stored(&self) -> Option<&[u8]> {
        Some(self.codes.all())
    }

    fn release(&self, rows: Range<usize>) {
        [&self.codes, &self.scales, &self.biases].iter().for_each(|part| part.release(&rows));
    }
}

fn unpack<const BITS: usize>(packed: &[u8], codes: &mut [u8]) {
    for (packed, codes) in packed.as_chunks::<BITS>().0.iter().zip(codes.as_chunks_mut().0) {
        *codes = eight_codes(packed);
    }
}
