//! Loading: turns a plan into the CPU's own operations, within the memory that there is.

use crate::{
    attention::paged::Layer,
    cache::{Format, HeadPage, Pages},
    delta,
    draft::Memory,
    experts::{self, Mixture},
    linear::Linear,
    pool::Pool,
    simd::Simd,
    weights::Weights,
};
use fulmar_core::{
    Activation, Capacity, Convolution, DeviceError, DeviceInfo, Draft, Ends, Join, LoadOptions, Matrix, Norm,
    PAGE, Plan, Progress,
};

/// Enough rows that a prompt's weights are fetched and unpacked rarely, and few enough that its
/// activations stay in cache and a step ends soon.
const PREFILL_ROWS: usize = 512;
const DECODE_ROWS: usize = 64;

/// As in [`fulmar_core::Op`].
pub enum Op {
    Project { norm: Norm, parts: Vec<Linear> },
    Attend(Box<Layer>),
    Recur(delta::Layer),
    Gate { norm: Norm, pair: Box<[Linear; 2]>, activation: Activation },
    Experts(Box<Mixture>),
    Inject { gate: Linear, activation: Activation, input: usize },
    Accumulate(Linear),
    Output(Linear),
    Hold(Option<Norm>),
    Join(Join),
    Tap { index: usize, norm: Option<Norm> },
    Remember(Norm),
    Recall(Norm),
    Fuse(Linear),
    Store(Box<Layer>),
    Convolve { norm: Norm, convolution: Convolution, projection: Linear },
    Settle(Convolution),
}

pub struct Model {
    /// Only ever read a row at a time, so it stays in its source, as does the table of layer inputs.
    pub embedding: Matrix,
    pub ends: Ends,
    /// The projection of the layer inputs.
    pub projection: Option<Linear>,
    pub ops: Vec<Op>,
    pub norm: Norm,
    pub head: Linear,
    pub draft: Option<Draft>,
    /// Its selector's projection, its remembered rows, and the elements in its rows of features.
    pub selector: Option<Linear>,
    pub memory: Memory,
    pub features: usize,
    /// Bytes of weights in memory.
    pub bytes: u64,
    pub capacity: Capacity,
}

impl Model {
    /// Also returns the empty pools of cache pages, and the slots of recurrent state.
    pub fn load<S: Simd>(
        s: S,
        plan: &Plan,
        options: &LoadOptions,
        (pool, device): (&Pool, &DeviceInfo),
        progress: Progress,
    ) -> Result<(Self, Vec<Pages>, Pages), DeviceError> {
        let bytes: u64 = plan.products().map(Weights::bytes).sum();
        let free = crate::host::free_memory().min(options.memory.unwrap_or(u64::MAX));
        let needed = bytes + scratch_bytes(plan);
        let cache_bytes =
            free.checked_sub(needed).ok_or_else(|| DeviceError::model_too_large(needed, free, device))?;

        let (mut done, total) = (0, plan.products().map(Matrix::bytes).sum());
        let mut load = |linear: &fulmar_core::Linear| {
            let weights = Weights::load(s, &linear.weights, pool, options.defer)?;
            done += linear.weights.bytes();
            // Padded experts are larger than the plan's.
            progress(done.min(total), total);
            Ok::<_, DeviceError>(Linear { weights, bias: linear.bias.clone() })
        };
        let mut pools: Vec<_> = plan.pools.iter().map(|_| Pages::default()).collect();
        let (mut ops, mut slots) = (Vec::new(), Pages::default());
        for op in &plan.ops {
            use fulmar_core::Op as Planned;
            ops.push(match op {
                Planned::Project { norm, parts } => Op::Project {
                    norm: norm.clone(),
                    parts: parts.iter().map(&mut load).collect::<Result<_, _>>()?,
                },
                Planned::Attend(op) => {
                    let layout = HeadPage { format: Format::of::<S>(options.cache), size: op.heads.size };
                    let words = &mut pools[op.pool].words;
                    let offset = match op.source.map(|source| &ops[source]) {
                        Some(Op::Attend(source)) => source.offset,
                        _ => std::mem::replace(words, *words + op.heads.key_value * layout.words()),
                    };
                    Op::Attend(Box::new(Layer { op: op.clone(), layout, offset }))
                }
                Planned::Recur(rule) => Op::Recur(delta::Layer::new(rule, &mut slots)),
                Planned::Gate { norm, gate, up, activation } => Op::Gate {
                    norm: norm.clone(),
                    pair: Box::new([load(gate)?, load(up)?]),
                    activation: *activation,
                },
                Planned::Experts(experts) => Op::Experts(Box::new(Mixture::load(experts, &mut load)?)),
                Planned::Inject { gate, activation, input } => {
                    Op::Inject { gate: load(gate)?, activation: *activation, input: *input }
                }
                Planned::Accumulate(linear) => Op::Accumulate(load(linear)?),
                Planned::Output(linear) => Op::Output(load(linear)?),
                Planned::Hold(norm) => Op::Hold(norm.clone()),
                Planned::Join(join) => Op::Join(join.clone()),
                Planned::Tap { index, norm } => Op::Tap { index: *index, norm: norm.clone() },
                Planned::Remember(norm) => Op::Remember(norm.clone()),
                Planned::Recall(norm) => Op::Recall(norm.clone()),
                Planned::Fuse(linear) => Op::Fuse(load(linear)?),
                Planned::Store { attend, cache } => {
                    let Op::Attend(owner) = &ops[*cache] else { unreachable!("only attention has a cache") };
                    Op::Store(Box::new(Layer { op: attend.clone(), ..**owner }))
                }
                Planned::Convolve { norm, convolution } => Op::Convolve {
                    norm: norm.clone(),
                    convolution: convolution.clone(),
                    projection: load(&convolution.projection.clone().into())?,
                },
                Planned::Settle(convolution) => Op::Settle(convolution.clone()),
            });
        }
        let Plan { embedding, norm, head, ends, draft, .. } = plan.clone();
        let selector =
            draft.as_ref().and_then(Draft::selector).map(|own| load(&own.projection.clone().into()));
        let (selector, features) = (selector.transpose()?, plan.features());
        let memory = draft.as_ref().and_then(Draft::memory).map_or(Memory::default(), |pool| {
            let words = &mut pools[pool].words;
            Memory { pool, offset: std::mem::replace(words, *words + PAGE * plan.width() / 2) }
        });
        let projection = ends.layer_inputs.as_ref().map(|inputs| load(&inputs.projection.clone().into()));
        let (projection, head) = (projection.transpose()?, load(&head.into())?);
        let capacity = Capacity {
            prefill_rows: PREFILL_ROWS,
            decode_rows: DECODE_ROWS,
            cache_bytes,
            page_bytes: pools.iter().map(|pages| 4 * pages.words as u64).collect(),
            slot_bytes: 4 * slots.words as u64,
            pages: 1 << 24,
            queue: 1,
        };
        Ok((
            Self {
                embedding,
                ends,
                projection,
                ops,
                norm,
                head,
                draft,
                selector,
                memory,
                features,
                bytes,
                capacity,
            },
            pools,
            slots,
        ))
    }
}

/// What the largest step needs: the stream and a held branch, three branches and an encoded input, layer
/// inputs, the experts' own, and logits.
fn scratch_bytes(plan: &Plan) -> u64 {
    let (mut branch, mut mixture) = (0, 0);
    for op in &plan.ops {
        match op {
            fulmar_core::Op::Gate { up, .. } => branch = branch.max(up.weights.rows),
            fulmar_core::Op::Experts(all) => {
                branch = branch.max(all.shared.as_ref().map_or(0, |one| one.up.weights.rows));
                mixture = mixture.max(experts::Scratch::row_len(all));
            }
            _ => branch = branch.max(op.linears().iter().map(|linear| linear.weights.rows).sum()),
        }
    }
    let inputs = plan.ends.layer_inputs.as_ref().map_or(0, |inputs| inputs.table.cols);
    let row = 2 * plan.width() + 4 * branch + inputs + mixture + 2 * plan.features();
    4 * (PREFILL_ROWS * row + DECODE_ROWS * plan.vocabulary()) as u64
}
