//! Single instructions, each with a PTX form and a portable one.

use super::{Float4, Isa, Quad, UNITS};
use cubecl::{frontend::ReadValue, intrinsic, prelude::*};
use half::f16;

/// The value of a variable. `gpu_asm!` would otherwise take the address of a mutable one.
#[cube]
#[allow(unused_variables)]
pub fn read<T: CubePrimitive>(variable: T) -> T {
    intrinsic!(|scope| variable.read_value(scope).into())
}

/// Lets the next kernel start. Until that calls [`wait`], it may read only what earlier steps wrote, and what
/// this kernel has waited for or has [`publish`]ed by now.
#[cube]
pub fn release(#[comptime] isa: Isa) {
    if isa.overlap {
        gpu_asm!("griddepcontrol.launch_dependents;");
    }
}

/// Waits for the previous kernel. Every kernel calls it, so this also waits for all earlier ones.
#[cube]
pub fn wait(#[comptime] isa: Isa) {
    if isa.overlap {
        gpu_asm!("griddepcontrol.wait;");
    }
}

/// Loads constant data that is read once per step. In PTX the load stays ahead of [`wait`], and is
/// marked to leave the caches first, which keeps activations and small tables in them. It is not a
/// read-only (`.nc`) load, because the assembler sinks those to their first use.
#[cube]
pub fn stream_quad(quads: &[Quad], index: usize, #[comptime] isa: Isa) -> Quad {
    if isa.ptx {
        let out: Quad;
        gpu_asm!(
            "ld.global.L1::no_allocate.L2::cache_hint.L2::256B.v4.u32 {out}, [{at}], {policy};",
            out = out(_) out, at = in(_) &quads[index], policy = in(_) read::<u64>(evict_first()), options(nomem),
        );
        out
    } else {
        quads[index]
    }
}

/// [`stream_quad`] for one word.
#[cube]
pub fn stream_word(words: &[u32], index: usize, #[comptime] isa: Isa) -> u32 {
    if isa.ptx {
        let out: u32;
        gpu_asm!(
            "ld.global.L1::no_allocate.L2::cache_hint.u32 {out}, [{at}], {policy};",
            out = out(_) out, at = in(_) &words[index], policy = in(_) read::<u64>(evict_first()), options(nomem),
        );
        out
    } else {
        words[index]
    }
}

/// Loads a quad that no other unit nearby will read. In PTX the load keeps its place relative to [`wait`].
#[cube]
pub fn early_quad(quads: &[Quad], index: usize, #[comptime] isa: Isa) -> Quad {
    if isa.ptx {
        let out: Quad;
        gpu_asm!(
            "ld.global.L1::no_allocate.L2::256B.v4.u32 {out}, [{at}];",
            out = out(_) out, at = in(_) &quads[index], options(nomem),
        );
        out
    } else {
        quads[index]
    }
}

/// Asks for `count` constant words, a multiple of 4 from a multiple of 4, to be brought into the second-level
/// cache. One unit asks for all of them. It does nothing without dependent launch.
#[cube]
pub fn prefetch_words(words: &[u32], first: usize, count: usize, #[comptime] isa: Isa) {
    if isa.overlap {
        let bytes = 4 * count as u32;
        gpu_asm!(
            "cp.async.bulk.prefetch.L2.global [{at}], {bytes};",
            at = in(_) &words[first], bytes = in(_) read::<u32>(bytes), options(nomem),
        );
    }
}

/// Asks for the line that holds a float to be brought into the second-level cache. PTX only.
#[cube]
pub fn prefetch_line(floats: &[f32], index: usize) {
    gpu_asm!("prefetch.global.L2 [{at}];", at = in(_) &floats[index], options(nomem));
}

/// The shared-memory address of the first quad. PTX only.
#[cube]
pub fn address(quads: &Shared<[Quad]>) -> u32 {
    let out: u32;
    gpu_asm!(
        "{{ .reg .u64 wide; cvta.to.shared.u64 wide, {start}; cvt.u32.u64 {out}, wide; }}",
        start = in(_) &quads[0], out = out(_) out, options(nomem),
    );
    out
}

/// Starts copying a quad to a shared-memory address. PTX only.
#[cube]
pub fn copy(quads: &[Quad], index: usize, to: u32) {
    gpu_asm!("cp.async.cg.shared.global [{to}], [{from}], 16;", to = in(_) read::<u32>(to), from = in(_) &quads[index]);
}

/// Where quad `run` of 8 lies in a row of shared memory, under the 128-byte swizzle.
#[cube]
pub fn swizzled(row: usize, run: usize) -> usize {
    8 * row + (run ^ (row % 8))
}

/// The upper word of `wgmma`'s descriptor for such rows: 1,024 bytes between groups of 8, and that swizzle.
pub const SWIZZLED_ROWS: u32 = (1024 / 16) | (1 << 30);

/// Makes this unit's writes visible to a kernel that it then [`release`]s, which reads them with [`published`].
#[cube]
pub fn publish(#[comptime] isa: Isa) {
    if isa.overlap {
        gpu_asm!("fence.acq_rel.gpu;");
    }
}

/// Loads a word that an earlier kernel wrote, past any cache that [`wait`] has not yet refreshed.
#[cube]
pub fn published(words: &[u32], index: usize, #[comptime] isa: Isa) -> u32 {
    if isa.overlap {
        let out: u32;
        gpu_asm!("ld.relaxed.gpu.global.u32 {out}, [{at}];", out = out(_) out, at = in(_) &words[index]);
        out
    } else {
        words[index]
    }
}

/// Counts an arrival, and says whether it is the last of `all`, which also resets the counter. Between two
/// barriers, it publishes the workgroup's writes and lets it see those of earlier arrivals. PTX only.
#[cube]
pub fn arrives_last(counters: &[u32], index: usize, all: usize) -> bool {
    let before: u32;
    let last = all as u32 - 1;
    gpu_asm!(
        "atom.acq_rel.gpu.global.inc.u32 {before}, [{at}], {last};",
        before = out(_) before, at = in(_) &counters[index], last = in(_) read::<u32>(last),
    );
    before == last
}

#[cube]
fn evict_first() -> u64 {
    let policy: u64;
    gpu_asm!("createpolicy.fractional.L2::evict_first.b64 {policy}, 1.0;", policy = out(_) policy, options(pure, nomem));
    policy
}

#[cube]
pub fn quad(a: u32, b: u32, c: u32, d: u32) -> Quad {
    let mut out = Quad::new(a);
    out.insert(1usize, b);
    out.insert(2usize, c);
    out.insert(3usize, d);
    out
}

/// Where run `run` of a row is staged. Each chunk's 16 runs are transposed as a 4 x 4 square, so that
/// four neighbouring units read adjacent memory while each gets 32 consecutive columns.
#[cube]
pub fn slot(run: usize) -> usize {
    run / 16 * 16 + run % 4 * 4 + run / 4 % 4
}

/// The word in which pair `pair` of a row is staged.
#[cube]
pub fn pair_slot(pair: usize) -> usize {
    slot(pair / 4) * 4 + pair % 4
}

/// [`pair_slot`] in *regrouped* order, which has the words of each four quads transposed. A lane's weights all come
/// from its own 32 columns, whereas `wgmma` deals each quad of input to four lanes.
#[cube]
pub fn regrouped_slot(pair: usize) -> usize {
    pair / 64 * 64 + pair % 16 * 4 + pair / 16 % 4
}

/// Stages a run in either order. `quads` and `words` are the same buffer.
#[cube]
pub fn stage_run(
    quads: &mut [Quad],
    words: &mut [u32],
    run: usize,
    values: Quad,
    #[comptime] regrouped: bool,
) {
    if regrouped {
        #[unroll]
        for pair in 0..4usize {
            words[regrouped_slot(4 * run) + 4 * pair] = values.extract(pair);
        }
    } else {
        quads[slot(run)] = values;
    }
}

/// The first of two packed bf16 values.
#[cube]
pub fn low(pair: u32) -> f32 {
    f32::reinterpret(pair << 16)
}

/// The second of two packed bf16 values.
#[cube]
pub fn high(pair: u32) -> f32 {
    f32::reinterpret(pair & 0xffff_0000u32)
}

/// Rounds two values to bf16.
#[cube]
pub fn pack(first: f32, second: f32, #[comptime] isa: Isa) -> u32 {
    if isa.ptx {
        let out: u32;
        gpu_asm!(
            "cvt.rn.bf16x2.f32 {out}, {second}, {first};",
            out = out(_) out, second = in(_) read::<f32>(second), first = in(_) read::<f32>(first), options(pure, nomem),
        );
        out
    } else {
        round_bf16(first) | round_bf16(second) << 16
    }
}

#[cube]
fn round_bf16(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    select(bits & 0x7fff_ffffu32 > 0x7f80_0000u32, 0x7fc0u32, (bits + 0x7fff + (bits >> 16 & 1)) >> 16)
}

/// Widens a run of bf16.
#[cube]
pub fn unpack_run(run: Quad) -> Array<f32> {
    let mut out = Array::<f32>::new(8usize);
    #[unroll]
    for pair in 0..4usize {
        out[2 * pair] = low(run.extract(pair));
        out[2 * pair + 1] = high(run.extract(pair));
    }
    out
}

/// `sum` plus the products of two runs, added in order.
#[cube]
pub fn dot_run(a: &Array<f32>, b: &Array<f32>, sum: f32) -> f32 {
    let mut out = sum;
    #[unroll]
    for element in 0..8usize {
        out = fma(a[element], b[element], out);
    }
    out
}

/// Rounds `values[at..at + 8]` to bf16.
#[cube]
pub fn pack_run(values: &Array<f32>, #[comptime] at: usize, #[comptime] isa: Isa) -> Quad {
    let mut out = Quad::new(0u32);
    #[unroll]
    for pair in 0..4usize {
        out.insert(pair, pack(values[at + 2 * pair], values[at + 2 * pair + 1], isa));
    }
    out
}

/// Widens one of two packed IEEE halves.
#[cube]
pub fn widen_half(pair: u32, #[comptime] which: usize, #[comptime] isa: Isa) -> f32 {
    if isa.ptx {
        let out: f32;
        gpu_asm!(
            "{{ .reg .f16 h0, h1; mov.b32 {{h0, h1}}, {pair}; cvt.f32.f16 {out}, h{which}; }}",
            pair = in(_) read::<u32>(pair), out = out(_) out, options(pure, nomem),
        );
        out
    } else if isa.half {
        f32::cast_from(Vector::<f16, Const<2>>::reinterpret(pair).extract(which))
    } else {
        // Subnormal halves go through an integer, since a device may flush subnormal floats.
        let bits = pair >> comptime!(16 * which as u32);
        let size = bits & 0x7fff;
        let normal = (size << 13) + select(size >= 0x7c00, 0x7000_0000u32, 0x3800_0000u32);
        let tiny = u32::reinterpret(f32::cast_from(size) * comptime!(2f32.powi(-24)));
        f32::reinterpret(select(size < 0x400, tiny, normal) | (bits & 0x8000) << 16)
    }
}

/// `value & mask | base`.
#[cube]
pub fn mask_or(value: u32, #[comptime] mask: u32, base: u32, #[comptime] isa: Isa) -> u32 {
    if isa.ptx {
        let out: u32;
        gpu_asm!(
            "lop3.b32 {out}, {value}, {mask}, {base}, 0xea;",
            out = out(_) out, value = in(_) read::<u32>(value), base = in(_) read::<u32>(base), options(pure, nomem),
        );
        out
    } else {
        value & mask | base
    }
}

/// `a * b + c` on pairs of bf16. PTX only.
#[cube]
pub fn fma_pairs(a: u32, b: u32, c: u32) -> u32 {
    let out: u32;
    gpu_asm!(
        "fma.rn.bf16x2 {out}, {a}, {b}, {c};",
        out = out(_) out, a = in(_) read::<u32>(a), b = in(_) read::<u32>(b), c = in(_) read::<u32>(c), options(pure, nomem),
    );
    out
}

/// Packs half `which` of `first` with the same half of `second`. PTX only.
#[cube]
pub fn interleave(first: u32, second: u32, #[comptime] which: usize) -> u32 {
    let out: u32;
    let bytes = comptime!([0x5410u32, 0x7632][which]);
    gpu_asm!(
        "prmt.b32 {out}, {first}, {second}, {bytes};",
        out = out(_) out, first = in(_) read::<u32>(first), second = in(_) read::<u32>(second), options(pure, nomem),
    );
    out
}

/// A warp's `c + a * b` for a 16 x 16 `a` and a 16 x 8 `b` of bf16, in `mma.m16n8k16`'s register
/// layout. PTX only.
#[cube]
pub fn mma(a: Quad, b0: u32, b1: u32, c: Float4) -> Float4 {
    let out: Float4;
    gpu_asm!(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {out}, {a}, {{{b0}, {b1}}}, {c};",
        out = out(_) out, a = in(_) read::<Quad>(a), b0 = in(_) read::<u32>(b0), b1 = in(_) read::<u32>(b1), c = in(_) read::<Float4>(c), options(nomem),
    );
    out
}

/// The four sums of tile `tile`.
#[cube]
pub fn four(sums: &Array<f32>, #[comptime] tile: usize) -> Float4 {
    let mut out = Float4::new(0.0f32);
    #[unroll]
    for index in 0..4usize {
        out.insert(index, sums[4 * tile + index]);
    }
    out
}

#[cube]
pub fn set_four(sums: &mut Array<f32>, #[comptime] tile: usize, values: Float4, #[comptime] halves: usize) {
    #[unroll]
    for index in 0..comptime!(2 * halves) {
        sums[4 * tile + index] = values.extract(index);
    }
}

/// Adds to tile `tile` of `sums`, with one half of a quad as the second operand. PTX only.
#[cube]
pub fn add_product(
    first: Quad,
    second: Quad,
    #[comptime] half: usize,
    sums: &mut Array<f32>,
    #[comptime] tile: usize,
) {
    let product = mma(
        first,
        second.extract(comptime!(2 * half)),
        second.extract(comptime!(2 * half + 1)),
        four(&*sums, tile),
    );
    set_four(sums, tile, product, 2usize);
}

/// Transposes an 8 x 8 matrix of which lane `4g + t` holds pair `t` of row `g`. PTX only.
#[cube]
pub fn transposed(pair: u32) -> u32 {
    let out: u32;
    gpu_asm!("movmatrix.sync.aligned.m8n8.trans.b16 {out}, {pair};", out = out(_) out, pair = in(_) read::<u32>(pair), options(nomem));
    out
}

/// Dots 16 vectors with 8 others over 32 elements. Lane `4g + t` brings run `t` of vectors `g`
/// (`upper`) and `g + 8` (`lower`) and of other vector `g`. It gets back, added to `sums`, the products
/// of `g` and then of `g + 8` with others `2t` and `2t + 1`. PTX only.
#[cube]
pub fn mma_runs(upper: Quad, lower: Quad, other: Quad, sums: Float4) -> Float4 {
    let mut out = sums;
    #[unroll]
    for step in 0..2usize {
        let (first, second) = comptime!((2 * step, 2 * step + 1));
        out = mma(operand(upper, lower, step), other.extract(first), other.extract(second), out);
    }
    out
}

/// The first or second half of two runs, as [`mma`]'s first operand.
#[cube]
pub fn operand(upper: Quad, lower: Quad, #[comptime] step: usize) -> Quad {
    let (first, second) = comptime!((2 * step, 2 * step + 1));
    quad(upper.extract(first), lower.extract(first), upper.extract(second), lower.extract(second))
}

#[cube]
pub fn exp2(x: f32, #[comptime] isa: Isa) -> f32 {
    if isa.ptx {
        let out: f32;
        gpu_asm!("ex2.approx.ftz.f32 {out}, {x};", out = out(_) out, x = in(_) read::<f32>(x), options(pure, nomem));
        out
    } else {
        // Some drivers return NaN for arguments far outside the range of the result.
        (select(x < -150.0f32, -150.0f32, x) * comptime!(std::f32::consts::LN_2)).exp()
    }
}

/// The cosine and sine of `phase / 2^32` turns.
#[cube]
pub fn cos_sin(phase: u32, #[comptime] isa: Isa) -> (f32, f32) {
    let angle = f32::cast_from(i32::reinterpret(phase)) * comptime!(std::f32::consts::TAU / 2f32.powi(32));
    if isa.ptx {
        let cos: f32;
        let sin: f32;
        gpu_asm!("cos.approx.ftz.f32 {cos}, {angle};", cos = out(_) cos, angle = in(_) read::<f32>(angle), options(pure, nomem));
        gpu_asm!("sin.approx.ftz.f32 {sin}, {angle};", sin = out(_) sin, angle = in(_) read::<f32>(angle), options(pure, nomem));
        (cos, sin)
    } else {
        (angle.cos(), angle.sin())
    }
}

/// `1 / (1 + e^-x)`.
#[cube]
pub fn sigmoid(x: f32, #[comptime] isa: Isa) -> f32 {
    1.0f32 / (1.0f32 + exp2(min(x * comptime!(-std::f32::consts::LOG2_E), 100.0f32), isa))
}

/// The sum over each aligned group of `lanes` units, the same in all of them.
#[cube]
pub fn group_sum(value: f32, #[comptime] lanes: usize) -> f32 {
    let mut sum = value;
    #[unroll]
    for level in 0..comptime!(lanes.ilog2()) {
        sum += plane_shuffle_xor(sum, comptime!(1u32 << level));
    }
    sum
}

/// The maximum over each aligned group of `lanes` units.
#[cube]
pub fn group_max(value: f32, #[comptime] lanes: usize) -> f32 {
    let mut largest = value;
    #[unroll]
    for level in 0..comptime!(lanes.ilog2()) {
        largest = max(largest, plane_shuffle_xor(largest, comptime!(1u32 << level)));
    }
    largest
}

/// [`group_max`] for integers. In PTX the group is a warp.
#[cube]
pub fn group_top(value: u32, #[comptime] lanes: usize, #[comptime] isa: Isa) -> u32 {
    if isa.ptx {
        let out: u32;
        gpu_asm!("redux.sync.max.u32 {out}, {value}, 0xffffffff;", out = out(_) out, value = in(_) read::<u32>(value), options(nomem));
        out
    } else {
        let mut largest = value;
        #[unroll]
        for level in 0..comptime!(lanes.ilog2()) {
            largest = max(largest, plane_shuffle_xor(largest, comptime!(1u32 << level)));
        }
        largest
    }
}

/// The sum over a workgroup, the same in every unit. `exchange` has a word per 8 of its `units`, a multiple of 64.
#[cube]
pub fn sum_over(exchange: &mut Shared<[u32]>, value: f32, #[comptime] units: usize) -> f32 {
    let parts = spread(exchange, group_sum(value, 8usize), units);
    let mut sum = parts[0];
    #[unroll]
    for index in 1..comptime!(units / 64) {
        sum += parts[index];
    }
    group_sum(sum, 8usize)
}

/// [`sum_over`] a workgroup of [`UNITS`].
#[cube]
pub fn block_sum(exchange: &mut Shared<[u32]>, value: f32) -> f32 {
    sum_over(exchange, value, UNITS)
}

/// [`block_sum`]'s twin for the maximum.
#[cube]
pub fn block_max(exchange: &mut Shared<[u32]>, value: f32) -> f32 {
    let parts = spread(exchange, group_max(value, 8usize), UNITS);
    group_max(max(max(parts[0], parts[1]), max(parts[2], parts[3])), 8usize)
}

/// Hands the values of all groups of 8 units to every group, an eighth of them to a unit.
#[cube]
fn spread(exchange: &mut Shared<[u32]>, value: f32, #[comptime] units: usize) -> Array<f32> {
    let unit = UNIT_POS as usize;
    sync_cube();
    if unit % 8 == 0 {
        exchange[unit / 8] = u32::reinterpret(value);
    }
    sync_cube();
    let mut parts = Array::<f32>::new(comptime!(units / 64));
    #[unroll]
    for step in 0..comptime!(units / 64) {
        parts[step] = f32::reinterpret(exchange[8 * step + unit % 8]);
    }
    parts
}

/// An array of `len` copies of `value`.
#[cube]
pub fn filled<T: CubePrimitive>(value: T, #[comptime] len: usize) -> Array<T> {
    let mut out = Array::<T>::new(len);
    #[unroll]
    for index in 0..len {
        out[index] = value;
    }
    out
}
