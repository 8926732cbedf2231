//! Prefill's matrix product on Hopper's `wgmma`, for weights as they are stored. PTX only.
//!
//! Each warp unpacks one tile into registers, as its quarter of a *team*'s first operand. Rows of input pass
//! through a ring of *stages* in shared memory, a chunk at a time. Every sum takes the columns in the same order,
//! whatever the shape of the workgroup.

use super::{
    Float4, Isa, Quad, TILE, UNITS,
    experts::gated_run,
    kernel,
    pairs::{packed, regain},
    primitives::{
        SWIZZLED_ROWS, address, copy, operand, pack_run, quad, read, release, stage_run, swizzled, wait,
    },
    steering::fence_registers,
    task::{Kind, Share, Task},
    weights::{code_tables, fetch_any, holds, prefetch},
};
use cubecl::prelude::*;

/// Chunks of weights that are prefetched at a time.
const STRETCH: usize = 8;

/// Copies staged rows to [regrouped](super::primitives::regrouped_slot) order, unless their source could write that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Regroup {
    pub isa: Isa,
}

impl Regroup {
    /// Per workgroup. The count of quads is rounded up to this.
    pub const QUADS: usize = UNITS;
}

kernel!(Regroup => regroup_kernel::RegroupKernel(staged, converted), |_| UNITS);

#[cube(launch_unchecked)]
fn regroup_kernel(staged: &[u32], converted: &mut [Quad], #[comptime] config: Regroup) {
    release(config.isa);
    wait(config.isa);
    let at = CUBE_POS_X as usize * UNITS + UNIT_POS as usize;
    let first = at / 4 * 16 + at % 4;
    converted[at] = quad(staged[first], staged[first + 4], staged[first + 8], staged[first + 12]);
}

/// Warps alternate between a gate's tiles and an up projection's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Warpgroup {
    pub task: Task,
    /// A multiple of 16.
    pub rows: usize,
    /// Of four warps: 1, 2 or 4.
    pub teams: usize,
    /// Chunks of weights that each warp keeps in flight. It divides their count.
    pub depth: usize,
    /// At least 4.
    pub stages: usize,
    /// A gate stages its product in regrouped order.
    pub regroups: bool,
}

impl Warpgroup {
    pub fn grid(&self, count: usize) -> [usize; 3] {
        self.task.grid(count, self.rows, 4 * self.teams)
    }

    /// Quads of a stage that each unit copies.
    fn copies(&self) -> usize {
        self.rows / 8 / self.teams
    }
}

kernel!(Warpgroup => warpgroup_kernel::WarpgroupKernel(quads, words, bias, order, bundles, input, out, out_words),
    |this| 128 * this.teams);

#[cube(launch_unchecked)]
fn warpgroup_kernel(
    quads: &[Quad],
    words: &[u32],
    bias: &[f32],
    order: &[u32],
    bundles: &[u32],
    input: &[Quad],
    out: &mut [Quad],
    out_words: &mut [u32],
    #[comptime] config: Warpgroup,
) {
    let Warpgroup { task, rows, teams, depth, stages, .. } = comptime!(config);
    let (isa, sections, sets, chunks) =
        comptime!((task.isa, task.sections, task.sets(), task.sections.chunks()));
    // Products stay in flight from one statement to the next, so the compiler must not move their sums.
    let all = comptime!(rows / 2);
    let zeros = comptime!((0..all).map(|index| format!("mov.f32 sum{index}, 0.0;")).collect::<String>());
    gpu_asm!(".reg .f32 sum<{all}>; {zeros}");
    release(isa);
    if comptime!(task.sort().is_some()) {
        wait(isa);
    }
    let share = Share::read(bundles, rows, task);
    if share.count == 0 {
        terminate!();
    }
    let (unit, warp) = (UNIT_POS as usize, UNIT_POS as usize / 32);
    let own = (share.group * comptime!(4 * teams) + warp) / sets;
    let tile = share.weights(min(own, comptime!(task.tiles() - 1)), warp % sets, task);
    let mut held = Array::<u32>::new(comptime!(depth * sections.held()));
    #[unroll]
    for early in 0..depth {
        fetch_any(
            quads,
            words,
            tile,
            early.runtime(),
            &mut held,
            comptime!(early * sections.held()),
            sections,
            isa,
        );
    }
    prefetch_stretch(words, tile, 0usize, task);
    let tables = code_tables(sections);
    let memory = Shared::<[Quad]>::new_aligned_slice(comptime!(stages * rows * 16), 1024usize);
    let ring = address(&memory);
    wait(isa);

    let mut sources = Array::<usize>::new(comptime!(config.copies()));
    #[unroll]
    for index in 0..comptime!(config.copies()) {
        let source =
            share.target(order, comptime!(index * 8 * teams) + unit / 16, task) / comptime!(task.ways());
        sources[index] = source * comptime!(16 * chunks) + unit % 16;
    }
    #[unroll]
    for chunk in 0..comptime!(stages - 2) {
        start_copy(input, &sources, ring, chunk.runtime(), config);
    }
    finish_copy(config);
    // Teams take turns at the matrix units, so that the others unpack meanwhile. The turns also publish the stages.
    let turns = comptime!(teams > 1);
    if turns {
        sync_cube();
        if warp / 4 == comptime!(teams - 1) {
            pass_turn(0usize);
        }
    }
    for round in range_stepped(0usize, chunks.runtime(), depth.runtime()) {
        gpu_asm!(".pragma \"nounroll\";");
        #[unroll]
        for step in 0..comptime!(2 * depth) {
            let (chunk, half, at) =
                (round + comptime!(step / 2), comptime!(step % 2), comptime!(step / 2 * sections.held()));
            let weights = unpack(&held, &tables, tile, at, half, task);
            if comptime!(half == 1) {
                finish_copy(config);
                fetch_any(
                    quads,
                    words,
                    tile,
                    min(chunk + depth, comptime!(chunks - 1)),
                    &mut held,
                    at,
                    sections,
                    isa,
                );
            }
            if turns {
                gpu_asm!("bar.sync {id}, 256;", id = in(_) read::<u32>(warp as u32 / 4 + 1));
            } else if comptime!(half == 0) {
                sync_cube();
            }
            multiply(&weights, ring + (16 * rows * (chunk % stages * 16 + 8 * half)) as u32, rows);
            if turns {
                pass_turn((warp / 4 + 1) % teams);
            }
            if comptime!(half == 0) {
                // By now no warp still reads the stage of the chunk before last.
                start_copy(input, &sources, ring, chunk + comptime!(stages - 2), config);
                if chunk % STRETCH == 0 {
                    prefetch_stretch(words, tile, chunk + STRETCH, task);
                }
            }
            let pending = comptime!(usize::from(teams == 1));
            gpu_asm!("wgmma.wait_group.sync.aligned {pending};");
        }
    }
    gpu_asm!("wgmma.wait_group.sync.aligned 0;");

    // For each side, and then the factor on the sums.
    let mut addends = Float4::new(-0.0f32);
    #[unroll]
    for index in 0..comptime!(sections.len()) {
        if holds(tile, sections, index) {
            addends.insert(2usize, comptime!(regain(sections.get(index), isa)).runtime());
        }
    }
    #[unroll]
    for side in 0..comptime!(2 * usize::from(task.bias)) {
        addends.insert(side, bias[tile * TILE + 8 * side + unit % 32 / 4]);
    }
    if comptime!(task.kind == Kind::Residual) {
        if own < comptime!(task.tiles()) {
            let width = comptime!(task.tiles() * TILE);
            let first = share.target(order, unit % 4 * 2, task) * width + own * TILE + unit % 32 / 4;
            #[unroll]
            for index in 0..all {
                let at = first + comptime!((index / 4 * 8 + index % 2) * width + index / 2 % 2 * 8);
                // Each element has one writer, so the order of additions is fixed.
                gpu_asm!("red.global.add.f32 [{at}], {value};", at = in(_) &out_words[at], value = in(_) read::<f32>(result(addends, index)));
            }
        }
    } else {
        write_rows(addends, &memory, &share, order, out, out_words, config);
    }
}

#[cube]
fn pass_turn(team: usize) {
    gpu_asm!("bar.arrive {id}, 256;", id = in(_) read::<u32>(team as u32 + 1));
}

#[cube]
fn prefetch_stretch(words: &[u32], tile: usize, first: usize, #[comptime] task: Task) {
    let (sections, chunks) = comptime!((task.sections, task.sections.chunks()));
    if UNIT_POS % 32 == 0 && first < chunks {
        #[unroll]
        for index in 0..comptime!(sections.len()) {
            if comptime!(sections.get(index).quant().is_some()) && holds(tile, sections, index) {
                prefetch(
                    words,
                    tile,
                    first,
                    min(chunks - first, STRETCH),
                    comptime!(sections.get(index)),
                    task.isa,
                );
            }
        }
    }
}

/// Starts copying this unit's quads of a chunk. A stage has all rows' first halves, and then their second.
#[cube]
fn start_copy(
    input: &[Quad],
    sources: &Array<usize>,
    ring: u32,
    chunk: usize,
    #[comptime] config: Warpgroup,
) {
    let unit = UNIT_POS as usize;
    let first = (chunk % config.stages * 2 + unit / 8 % 2) * comptime!(8 * config.rows)
        + swizzled(unit / 16, unit % 8);
    if chunk < comptime!(config.task.sections.chunks()) {
        #[unroll]
        for index in 0..comptime!(config.copies()) {
            copy(
                input,
                sources[index] + 16 * chunk,
                ring + 16 * (first + comptime!(index * 64 * config.teams)) as u32,
            );
        }
    }
    gpu_asm!("cp.async.commit_group;");
}

/// Waits for this unit's part of the next chunk.
#[cube]
fn finish_copy(#[comptime] config: Warpgroup) {
    let later = comptime!(config.stages - 3);
    gpu_asm!("cp.async.wait_group {later}; fence.proxy.async.shared::cta;");
}

/// The first operands for half of a chunk.
#[cube]
fn unpack(
    held: &Array<u32>,
    tables: &Shared<[f32]>,
    tile: usize,
    #[comptime] at: usize,
    #[comptime] half: usize,
    #[comptime] task: Task,
) -> Array<Quad> {
    let mut out = Array::<Quad>::new(4usize);
    #[unroll]
    for index in 0..comptime!(task.sections.len()) {
        if holds(tile, task.sections, index) {
            #[unroll]
            for own in 0..2usize {
                let run = comptime!(2 * half + own);
                let upper = packed(held, tables, at, 0usize, run, task.sections, index, task.isa);
                let lower = packed(held, tables, at, 1usize, run, task.sections, index, task.isa);
                #[unroll]
                for step in 0..2usize {
                    out[2 * own + step] = operand(upper, lower, step);
                }
            }
        }
    }
    fence_registers();
    out
}

/// Starts adding the products of half a chunk, whose input is at `address`, to the sums.
#[cube]
fn multiply(weights: &Array<Quad>, address: u32, #[comptime] rows: usize) {
    let sums = comptime!((0..rows / 2).map(|index| format!("sum{index}")).collect::<Vec<_>>().join(", "));
    let (low, high) = ((address >> 4) + 0x1_0000u32, comptime!(SWIZZLED_ROWS));
    gpu_asm!("wgmma.fence.sync.aligned;");
    #[unroll]
    for step in 0..4usize {
        gpu_asm!(
            "{{ .reg .b64 b; .reg .pred p; setp.eq.u32 p, 0, 0; mov.b64 b, {{{low}, {high}}};",
            "wgmma.mma_async.sync.aligned.m64n{rows}k16.f32.bf16.bf16 {{{sums}}}, {a}, b, p, 1, 1, 0; }}",
            low = in(_) read::<u32>(low + comptime!(2 * step as u32)), a = in(_) read::<Quad>(weights[step]),
        );
    }
    gpu_asm!("wgmma.commit_group.sync.aligned;");
}

/// A sum plus its side's addend. Of each four, two are for rows `2t` and `2t + 1` of 8 on side 0, and two on side 1.
#[cube]
fn result(addends: Float4, #[comptime] index: usize) -> f32 {
    let sum: f32;
    gpu_asm!("mov.f32 {sum}, sum{index};", sum = out(_) sum);
    fma(sum, addends.extract(2usize), addends.extract(comptime!(index / 2 % 2)))
}

/// Transposes the results through the ring, where each row then has a run for each warp and side.
#[cube]
fn write_rows(
    addends: Float4,
    memory: &Shared<[Quad]>,
    share: &Share,
    order: &[u32],
    out: &mut [Quad],
    out_words: &mut [u32],
    #[comptime] config: Warpgroup,
) {
    let (task, unit) = (config.task, UNIT_POS as usize);
    let (pitch, runs) = comptime!((8 * config.teams + 1, 8 * config.teams / task.sets()));
    sync_cube();
    #[unroll]
    for part in 0..comptime!(config.rows / 16) {
        let mut results = Array::<f32>::new(8usize);
        #[unroll]
        for index in 0..8usize {
            results[index] = result(addends, comptime!(8 * part + index));
        }
        let at = (16 * part + unit / 16 % 2 * 8 + unit % 8) * pitch + unit / 32 * 2 + unit / 8 % 2;
        gpu_asm!(
            "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [{at}], {words};",
            at = in(_) read::<u32>(address(memory) + 16 * at as u32), words = in(_) read::<Quad>(pack_run(&results, 0usize, task.isa)),
        );
    }
    sync_cube();
    #[unroll]
    for pass in 0..comptime!((config.rows * runs).div_ceil(128 * config.teams)) {
        let (row, own) = ((comptime!(pass * 128 * config.teams) + unit) / runs, unit % runs);
        let run = share.group * runs + own;
        if row < share.count && run < comptime!(2 * task.tiles()) {
            let first = share.target(order, row, task) * comptime!(2 * task.tiles());
            if comptime!(task.activation.is_some()) {
                let at = row * pitch + own / 2 * 4 + own % 2;
                let product =
                    gated_run(memory[at], memory[at + 2], comptime!(task.activation.unwrap()), task.isa);
                stage_run(out, out_words, first + run, product, config.regroups);
            } else {
                out[first + run] = memory[row * pitch + own];
            }
        }
    }
}
