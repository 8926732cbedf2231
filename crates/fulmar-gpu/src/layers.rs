//! A plan in the kernels' terms: first laid out on the host, to size it, and then sent to the device.

use crate::{
    context::Arena,
    kernels::{
        CHUNK, Real,
        attention::Shape,
        delta::Delta,
        draft::{Blend, Carry, Highest},
        join::Join,
        project::Output,
        touch::{Groups, Inject},
    },
    launch::{Buffer, Result},
    matrices::{Packed, Slab, Stack},
    mixture::Mixture,
};
use fulmar_core::{PAGE, Progress};
use std::ops::Range;

/// `M` is a matrix and `V` a table of words, on the host or on the device.
pub struct Layers<M = Packed, V = Buffer> {
    pub width: usize,
    pub vocabulary: usize,
    /// Of pages. Slots of recurrent state count as the pool after those.
    pub pools: usize,
    /// In shards.
    pub embedding: Vec<M>,
    pub layers: Vec<Layer<M, V>>,
    /// In shards; none when the embedding serves.
    pub head: Vec<M>,
    pub ending: Ending<V>,
    pub draft: Option<Draft<M, V>>,
}

/// What surrounds the head.
pub struct Ending<V = Buffer> {
    pub norm: Gains<V>,
    /// If that norm is centred, the kernel that applies it instead, with its table.
    pub centred: Option<(Join, V)>,
    pub cap: Option<Real>,
}

/// As in [`fulmar_core::Draft`].
pub struct Draft<M = Packed, V = Buffer> {
    pub layers: Range<usize>,
    pub ending: Ending<V>,
    pub selector: Option<(M, Highest)>,
    /// The pool of remembered rows, which are the last cache.
    pub memory: Option<usize>,
}

/// `cache` numbers the layers' [caches](Layers::caches).
pub enum Layer<M = Packed, V = Buffer> {
    Project(Projection<M, V>),
    Attend {
        shape: Shape,
        table: V,
        cache: usize,
    },
    Recur {
        delta: Delta,
        table: V,
        cache: usize,
    },
    Experts(Box<Mixture<M, V>>),
    Join {
        kernel: Join,
        table: V,
    },
    Groups {
        kernel: Groups,
        gains: V,
    },
    /// Starts the layer inputs from their table.
    LookUp {
        shards: Vec<M>,
        width: usize,
    },
    Inject {
        kernel: Inject,
        start: V,
    },
    Carry {
        kernel: Carry,
        table: V,
    },
    /// Only appends to another layer's cache.
    Store {
        shape: Shape,
        table: V,
        cache: usize,
    },
    Blend {
        kernel: Blend,
        base: V,
    },
}

/// What a projection reads, staged.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Input {
    Stream,
    Branch,
    /// Or what a convolution made of the stream.
    Features,
    Aside,
}

pub struct Projection<M = Packed, V = Buffer> {
    pub weights: M,
    /// `Logits` are a router's scores, or a convolution's changes.
    pub output: Output,
    pub input: Input,
    pub norm: Option<Gains<V>>,
    /// Any bias, then for a residual projection the next norm's weights.
    pub vectors: V,
    /// The bias again, in the type that the prefill product wants.
    pub bias: Option<V>,
}

/// A norm, its weights padded to the stream's width.
#[derive(Clone)]
pub struct Gains<V = Buffer> {
    pub weights: V,
    pub epsilon: Real,
}

pub type Outline = Layers<Stack, Vec<u32>>;

impl<M, V> Layers<M, V> {
    pub fn head(&self) -> &[M] {
        if self.head.is_empty() { &self.embedding } else { &self.head }
    }

    pub fn padded_width(&self) -> usize {
        self.width.next_multiple_of(CHUNK)
    }

    pub fn projections(&self) -> impl Iterator<Item = &Projection<M, V>> {
        self.layers
            .iter()
            .filter_map(|layer| if let Layer::Project(projection) = layer { Some(projection) } else { None })
    }

    pub fn attends(&self) -> impl Iterator<Item = Shape> {
        self.layers
            .iter()
            .filter_map(|layer| if let Layer::Attend { shape, .. } = layer { Some(*shape) } else { None })
    }

    /// For each layer that has memory of its own, its pool and its bytes in one page or slot.
    pub fn caches(&self) -> impl Iterator<Item = (usize, u64)> {
        let own = self.layers.iter().filter_map(|layer| match layer {
            Layer::Attend { shape, .. } if !shape.borrows => {
                Some((shape.pool, 4 * (shape.key_value * shape.block_words()) as u64))
            }
            Layer::Recur { delta, .. } => Some((self.pools, 4 * delta.slot_words() as u64)),
            _ => None,
        });
        own.chain(self.draft.iter().filter_map(|draft| Some((draft.memory?, (2 * PAGE * self.width) as u64))))
    }

    /// The layers that a step runs before its picks, and after them.
    pub fn stages(&self, drafts: bool) -> [&[Layer<M, V>]; 2] {
        let draft = self.draft.as_ref().map(|draft| &draft.layers);
        fulmar_core::stages(self.layers.len(), draft, drafts).map(|stage| &self.layers[stage])
    }

    pub fn selector(&self) -> Option<&(M, Highest)> {
        self.draft.as_ref()?.selector.as_ref()
    }
}

impl<M, V> Layer<M, V> {
    /// Whether it ends by staging the stream times the next norm's weights.
    pub fn is_residual(&self) -> bool {
        match self {
            Self::Project(projection) => projection.output == Output::Residual,
            Self::Experts(mixture) => mixture.ending.is_some(),
            _ => false,
        }
    }

    /// Whether it leaves the stream and its staged form as they were.
    pub fn is_aside(&self) -> bool {
        matches!(self, Self::Carry { .. })
    }
}

pub fn padded(values: impl IntoIterator<Item = f32>) -> Vec<u32> {
    let mut words: Vec<u32> = values.into_iter().map(f32::to_bits).collect();
    words.resize(words.len().next_multiple_of(CHUNK), 0);
    words
}

impl Outline {
    pub fn bytes(&self) -> u64 {
        let own = |layer: &Layer<Stack, _>| match layer {
            Layer::Project(projection) => projection.weights.bytes(),
            Layer::Experts(mixture) => mixture.products.iter().map(|(weights, _)| weights.bytes()).sum(),
            Layer::LookUp { shards, .. } => shards.iter().map(Stack::bytes).sum(),
            _ => 0,
        };
        let selector = self.selector().map(|(projection, _)| projection);
        self.embedding
            .iter()
            .chain(&self.head)
            .chain(selector)
            .map(Stack::bytes)
            .chain(self.layers.iter().map(own))
            .sum()
    }

    pub fn upload(&self, arena: &mut Arena, progress: Progress) -> Result<Layers> {
        let mut sender = Sender { arena, progress, slabs: Default::default(), done: 0, total: self.bytes() };
        let Self { width, vocabulary, pools, .. } = *self;
        let layers = Layers {
            width,
            vocabulary,
            pools,
            layers: self.layers.iter().map(|layer| sender.layer(layer)).collect::<Result<_>>()?,
            embedding: sender.shards(&self.embedding)?,
            head: sender.shards(&self.head)?,
            ending: sender.ending(&self.ending)?,
            draft: self.draft.as_ref().map(|draft| sender.draft(draft)).transpose()?,
        };
        progress(sender.total, sender.total);
        Ok(layers)
    }
}

struct Sender<'a> {
    arena: &'a mut Arena,
    progress: Progress<'a>,
    slabs: [Slab; 2],
    done: u64,
    total: u64,
}

impl Sender<'_> {
    fn layer(&mut self, layer: &Layer<Stack, Vec<u32>>) -> Result<Layer> {
        Ok(match layer {
            Layer::Project(from) => Layer::Project(Projection {
                weights: self.matrix(&from.weights)?,
                output: from.output,
                input: from.input,
                norm: from.norm.as_ref().map(|gains| self.gains(gains)).transpose()?,
                vectors: self.words(&from.vectors)?,
                bias: from.bias.as_ref().map(|bias| self.words(bias)).transpose()?,
            }),
            &Layer::Attend { shape, ref table, cache } => {
                Layer::Attend { shape, table: self.words(table)?, cache }
            }
            &Layer::Recur { delta, ref table, cache } => {
                Layer::Recur { delta, table: self.words(table)?, cache }
            }
            Layer::Experts(mixture) => {
                let Mixture { route, ref scales, experts, ways, activation, ref products, ref ending, aside } =
                    **mixture;
                let [first, second] = products.each_ref().map(|(weights, bias)| {
                    Result::Ok((
                        self.matrix(weights)?,
                        bias.as_ref().map(|bias| self.words(bias)).transpose()?,
                    ))
                });
                let (scales, products) = (self.words(scales)?, [first?, second?]);
                let ending = ending.as_ref().map(|table| self.words(table)).transpose()?;
                Layer::Experts(Box::new(Mixture {
                    route,
                    scales,
                    experts,
                    ways,
                    activation,
                    products,
                    ending,
                    aside,
                }))
            }
            Layer::Join { kernel, table } => Layer::Join { kernel: *kernel, table: self.words(table)? },
            Layer::Groups { kernel, gains } => Layer::Groups { kernel: *kernel, gains: self.words(gains)? },
            Layer::LookUp { shards, width } => Layer::LookUp { shards: self.shards(shards)?, width: *width },
            Layer::Inject { kernel, start } => Layer::Inject { kernel: *kernel, start: self.words(start)? },
            Layer::Carry { kernel, table } => Layer::Carry { kernel: *kernel, table: self.words(table)? },
            &Layer::Store { shape, ref table, cache } => {
                Layer::Store { shape, table: self.words(table)?, cache }
            }
            Layer::Blend { kernel, base } => Layer::Blend { kernel: *kernel, base: self.words(base)? },
        })
    }

    fn ending(&mut self, Ending { norm, centred, cap }: &Ending<Vec<u32>>) -> Result<Ending> {
        let centred = centred.as_ref().map(|(kernel, table)| self.words(table).map(|table| (*kernel, table)));
        Ok(Ending { centred: centred.transpose()?, norm: self.gains(norm)?, cap: *cap })
    }

    fn draft(
        &mut self,
        Draft { layers, ending, selector, memory }: &Draft<Stack, Vec<u32>>,
    ) -> Result<Draft> {
        let selector =
            selector.as_ref().map(|(stack, kernel)| self.matrix(stack).map(|packed| (packed, *kernel)));
        Ok(Draft {
            layers: layers.clone(),
            selector: selector.transpose()?,
            ending: self.ending(ending)?,
            memory: *memory,
        })
    }

    fn matrix(&mut self, stack: &Stack) -> Result<Packed> {
        stack.upload(self.arena, &mut self.slabs, &mut |bytes| {
            self.done += bytes;
            (self.progress)(self.done, self.total);
        })
    }

    fn shards(&mut self, stacks: &[Stack]) -> Result<Vec<Packed>> {
        stacks.iter().map(|stack| self.matrix(stack)).collect()
    }

    fn gains(&mut self, gains: &Gains<Vec<u32>>) -> Result<Gains> {
        Ok(Gains { weights: self.words(&gains.weights)?, epsilon: gains.epsilon })
    }

    fn words(&mut self, words: &[u32]) -> Result<Buffer> {
        self.arena.constant(words)
    }
}
