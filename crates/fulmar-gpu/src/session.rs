//! A loaded plan: its cache, its recorded steps, and the steps in flight.

mod answers;
mod probe;

use crate::{
    attend::Attention,
    context::{Arena, Context, launch},
    encode::{Extent, encode, encode_slots},
    kernels::attention::rotate::CopyPage,
    launch::{self, Buffer, Handle, Target},
    layers::{Layer, Layers, Outline},
    program::Program,
    scratch::{DECODE_ROWS, Scratch},
};
use fulmar_core::{
    Capacity, DeviceError, Executor, LoadOptions, PAGE, PageCopy, Phase, Picked, Plan, Progress, Step,
    probe::Probe,
};
use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

/// Memory left to the driver, for compiled kernels, graphs and its own rounding.
const RESERVE: u64 = 192 << 20;
/// Recorded steps that are kept.
const RECORDINGS: usize = 256;
/// Recording takes milliseconds, which an extent that is used only this often would not repay.
const UNRECORDED_USES: usize = 3;
/// More slots than an engine names. A buffer that holds this many does not limit page numbers.
const AMPLE_SLOTS: u64 = 512;

pub struct Session {
    /// First, so that its queue finishes before any buffer is freed.
    arena: Arena,
    layers: Layers,
    scratch: Scratch,
    capacity: Capacity,
    /// As [`Layers::caches`] lists them.
    caches: Vec<Buffer>,
    /// Per pool, the pages that its caches hold, and the bytes of each. The last pool's are slots.
    pages: Vec<usize>,
    sizes: Vec<u64>,
    meta: Buffer,
    words: Vec<u32>,
    /// The most rows in a band when decoding, and in prefill.
    band_rows: (usize, usize),
    recordings: HashMap<Extent, Handle>,
    /// How often each extent has been decoded.
    uses: HashMap<Extent, usize>,
    /// Whether a step has had several segments, so that the cache is likely to grow fast.
    busy: bool,
    queued: VecDeque<answers::Asked>,
}

fn band_rows(target: &Target, layers: &Layers) -> (usize, usize) {
    let rows = |phase| Attention::band_rows(target, layers.attends(), phase);
    (rows(Phase::Decode), rows(Phase::Prefill))
}

impl Session {
    pub fn load(
        context: &Arc<Context>,
        plan: &Plan,
        options: &LoadOptions,
        progress: Progress,
    ) -> Result<Self, DeviceError> {
        let (target, failed) = (context.target(), |cause| context.failed(cause));
        let unusable = |cause| DeviceError::Unusable(format!("{cause}; use `--device cpu`"));
        let outline = Outline::new(plan, options.cache, target).map_err(unusable)?;
        let sizes = Scratch::new(&outline, options.context, target);
        let mut pools = vec![0; outline.pools + 1];
        outline.caches().for_each(|(pool, bytes)| pools[pool] += bytes);

        let free = context.launcher.free_memory().map_err(failed)?.saturating_sub(RESERVE);
        let free = options.memory.map_or(free, |cap| cap.min(free));
        let fixed = outline.bytes() + sizes.bytes();
        let least = fixed + pools.iter().sum::<u64>();
        if least > free {
            return Err(DeviceError::model_too_large(least, free, &target.info));
        }
        // Growing copies one layer's cache at a time, which needs room for that layer twice.
        let layers = outline.caches().count() as u64;
        let cache_bytes = ((free - fixed) / (layers + 1) * layers).max(least - fixed);
        let fitting = outline.caches().map(|(pool, bytes)| (pool, target.buffer_bytes / bytes));
        let limits = fitting.filter(|&(pool, count)| pool < outline.pools || count < AMPLE_SLOTS);
        let pages = limits.map(|(_, count)| count as usize).min().unwrap_or(1 << 24);
        let capacity = Capacity {
            prefill_rows: sizes.prefill_rows,
            decode_rows: DECODE_ROWS,
            cache_bytes,
            page_bytes: pools[..outline.pools].to_vec(),
            slot_bytes: pools[outline.pools],
            pages,
            queue: 2,
        };

        let mut arena = Arena::new(context, options.poison).map_err(failed)?;
        let layers = outline.upload(&mut arena, progress).map_err(failed)?;
        let scratch = sizes.allocate(&mut arena).map_err(failed)?;
        let caches = layers
            .caches()
            .map(|(_, bytes)| arena.scratch(bytes as usize))
            .collect::<Result<_, _>>()
            .map_err(failed)?;
        let meta = arena.scratch(1 << 18).map_err(failed)?;
        arena.queue.drain().map_err(failed)?;
        Ok(Self {
            band_rows: band_rows(target, &layers),
            pages: vec![1; pools.len()],
            sizes: pools,
            arena,
            layers,
            scratch,
            capacity,
            caches,
            meta,
            words: Vec::new(),
            recordings: HashMap::new(),
            uses: HashMap::new(),
            busy: false,
            queued: VecDeque::new(),
        })
    }

    /// Makes room for every page and slot that a step writes.
    fn reserve(&mut self, step: &Step) -> Result<(), DeviceError> {
        for pool in 0..self.layers.pools {
            let written = step
                .segments
                .iter()
                .flat_map(|segment| &segment.pages[pool][segment.start / PAGE..segment.end().div_ceil(PAGE)]);
            let copied = step.copies.iter().filter(|copy| copy.pool == pool).map(|copy| &copy.to);
            let needed = written.chain(copied).max().map_or(0, |&page| page as usize + 1);
            if needed > self.pages[pool] {
                self.grow(pool, needed)?;
            }
        }
        let slots = step.segments.iter().map(|segment| segment.slots.to as usize + 1).max().unwrap_or(0);
        if self.capacity.slot_bytes > 0 && slots > self.pages[self.layers.pools] {
            self.grow(self.layers.pools, slots)?;
        }
        Ok(())
    }

    fn grow(&mut self, pool: usize, needed: usize) -> Result<(), DeviceError> {
        let (context, sizes, Capacity { cache_bytes, pages: most, .. }) =
            (self.arena.context.clone(), &self.sizes, &self.capacity);
        let used: u64 = self.pages.iter().zip(sizes).map(|(&pages, size)| pages as u64 * size).sum();
        let (held, size) = (self.pages[pool], sizes[pool]);
        let fits = (held + (cache_bytes.saturating_sub(used) / size) as usize).min(*most);
        if needed > fits {
            return Err(DeviceError::cache_too_large(
                needed as u64 * size,
                fits as u64 * size,
                &context.target().info,
            ));
        }
        // Growing is slow, so take some more: a small share of what is held. Several pools could each
        // need the same last pages, so they leave those alone.
        let ahead = ((self.arena.held / if self.busy { 12 } else { 50 }).max(80 << 20) / size)
            .min(64 + needed as u64) as usize;
        let spare = if sizes.iter().filter(|&&size| size > 0).count() == 1 || fits - needed > 16 * ahead {
            ahead
        } else {
            0
        };
        let pages = (needed + spare).min(fits);

        self.recordings.clear();
        for ((_, each), cache) in self.layers.caches().zip(&mut self.caches).filter(|(own, _)| own.0 == pool)
        {
            let bytes = pages as u64 * each;
            if cache.bytes < bytes {
                let moved = self.arena.scratch(bytes as usize).and_then(|larger| {
                    self.arena.queue.copy(cache, &larger)?;
                    self.arena.queue.drain().map(|()| larger)
                });
                let old = std::mem::replace(cache, moved.map_err(|cause| context.failed(cause))?);
                self.arena.held -= old.bytes;
            }
        }
        self.pages[pool] = pages;
        Ok(())
    }

    fn copy_page(&mut self, copy: &PageCopy) -> launch::Result<()> {
        self.arena.write(&self.meta, &[copy.from, copy.to, copy.turn as u32])?;
        let work = self.layers.layers.iter().filter_map(|layer| match layer {
            Layer::Attend { shape, table, cache } if shape.pool == copy.pool && !shape.borrows => {
                let (kernel, cache) = (CopyPage(*shape), &self.caches[*cache]);
                Some(launch(kernel, kernel.grid(), &[&self.meta, table, cache, cache]))
            }
            _ => None,
        });
        self.arena.run(work.collect())
    }

    /// Does all that comes before a step's launches.
    fn prepare(&mut self, step: &Step) -> launch::Result<Extent> {
        step.copies.iter().try_for_each(|copy| self.copy_page(copy))?;
        let band_rows = if step.phase == Phase::Decode { self.band_rows.0 } else { self.band_rows.1 };
        let mut extent = encode(step, band_rows, self.layers.vocabulary, &mut self.words);
        if self.capacity.slot_bytes > 0 {
            encode_slots(step, &mut extent, &mut self.words);
        }
        if 4 * self.words.len() as u64 > self.meta.bytes {
            self.arena.queue.drain()?;
            self.recordings.clear();
            let larger = self.arena.scratch(8 * self.words.len())?;
            self.arena.held -= std::mem::replace(&mut self.meta, larger).bytes;
        }
        self.arena.write(&self.meta, &self.words).map(|()| extent)
    }

    fn program(&self, extent: Extent) -> Program<'_> {
        let Self { layers, scratch, meta, caches, .. } = self;
        Program { target: self.arena.context.target(), layers, scratch, meta, caches, extent }
    }

    fn start(&mut self, step: &Step) -> launch::Result<answers::Asked> {
        let extent = self.prepare(step)?;
        self.launch(extent)?;
        let asked = self.ask(step)?;
        // A drafter's cache is brought up to date while the host reads the tokens.
        if self.layers.draft.is_some() && !step.drafts {
            self.launch(Extent { upkeep: true, ..extent }).inspect_err(|_| self.forget(&asked.words))?;
        }
        Ok(asked)
    }

    fn launch(&mut self, extent: Extent) -> launch::Result<()> {
        if self.uses.len() > 16 * RECORDINGS {
            self.uses.clear();
        }
        let mut is_rare = || {
            let uses = self.uses.entry(extent).or_default();
            *uses += 1;
            *uses <= UNRECORDED_USES
        };
        if extent.phase == Phase::Prefill || is_rare() {
            let work = self.program(extent).work(&mut Vec::new());
            return self.arena.run(work);
        }
        if !self.recordings.contains_key(&extent) {
            let commands = self.arena.context.compile(self.program(extent).work(&mut Vec::new()))?;
            if self.recordings.len() >= RECORDINGS {
                self.recordings.clear();
            }
            self.recordings.insert(extent, self.arena.queue.record(commands)?);
        }
        self.arena.queue.replay(&self.recordings[&extent])
    }
}

impl Executor for Session {
    fn capacity(&self) -> Capacity {
        self.capacity.clone()
    }

    fn submit(&mut self, step: &Step) -> Result<(), DeviceError> {
        self.busy |= step.segments.len() > 1;
        self.reserve(step)?;
        let asked = self.start(step);
        self.queued.push_back(asked.map_err(|cause| self.arena.context.failed(cause))?);
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<Picked>, DeviceError> {
        let asked = self.queued.pop_front().expect("a step was submitted");
        self.answer(&asked).map_err(|cause| self.arena.context.failed(cause))
    }

    fn peak_memory(&self) -> u64 {
        self.arena.held
    }

    fn probe(&mut self) -> Option<&mut dyn Probe> {
        Some(self)
    }
}
