//! A page of keys or values in shared memory, and its two products. PTX only.
//!
//! A tile is made of *pieces* of 64 keys by 64 elements. In a piece each key has 8 runs, which are
//! permuted by the key's low bits: the 128-byte swizzle that `wgmma` expects and that also lets
//! `ldmatrix` read without bank conflicts.

use crate::kernels::{
    Quad,
    primitives::{SWIZZLED_ROWS, add_product, filled, read, swizzled},
};
use cubecl::{
    frontend::{BuildAsmExpand, InputKind, ReadValue, RegSpec},
    intrinsic,
    prelude::*,
};

/// Quads in a piece.
pub const PIECE: usize = 512;

type Sums = Vector<f32, Const<32>>;

/// Waits until every unit's copies have landed and every unit has finished with the other stage.
#[cube]
pub fn arrive(#[comptime] hopper: bool) {
    gpu_asm!("cp.async.wait_all;");
    if hopper {
        gpu_asm!("fence.proxy.async.shared::cta;");
    }
    sync_cube();
}

/// A warp's 16 of the 64 queries at one address times the 64 keys at another, in `steps` of 16 elements.
#[cube]
pub fn scores(queries: u32, keys: u32, #[comptime] steps: usize, #[comptime] hopper: bool) -> Array<f32> {
    let mut out = filled::<f32>(0.0f32, 32usize);
    if hopper {
        let mut product = Sums::new(0.0f32);
        score_product(&mut product, read::<u32>(queries), read::<u32>(keys), steps);
        #[unroll]
        for index in 0..32usize {
            out[index] = product.extract(index);
        }
    } else {
        let lane = UNIT_POS as usize % 32;
        #[unroll]
        for step in 0..steps {
            let own = comptime!(step / 4 * PIECE)
                + swizzled(
                    UNIT_POS as usize % 128 / 32 * 16 + lane % 16,
                    comptime!(step % 4 * 2) + lane / 16,
                );
            let operand = load_matrices(queries + (16 * own) as u32, "");
            #[unroll]
            for pair in 0..4usize {
                let key = 16 * pair + lane / 16 * 8 + lane % 8;
                let at = comptime!(step / 4 * PIECE) + swizzled(key, comptime!(step % 4 * 2) + lane / 8 % 2);
                multiply_pair(operand, load_matrices(keys + (16 * at) as u32, ""), &mut out, pair);
            }
        }
    }
    out
}

/// Adds a warp's weights times the 64 values at address `values` to `sums`.
#[cube]
pub fn mix(
    weights: &Array<Quad>,
    values: u32,
    sums: &mut Array<f32>,
    #[comptime] steps: usize,
    #[comptime] hopper: bool,
) {
    if hopper {
        let pieces = comptime!(steps.div_ceil(4));
        #[unroll]
        for first in 0..comptime!(pieces.div_ceil(2)) {
            let (tile, at) = (values + comptime!((32 * first * PIECE) as u32), comptime!(64 * first));
            if comptime!(2 * first + 1 < pieces) {
                mix_pieces::<Const<64>>(weights, tile, sums, at, 64usize);
            } else {
                mix_pieces::<Const<32>>(weights, tile, sums, at, 32usize);
            }
        }
    } else {
        let lane = UNIT_POS as usize % 32;
        #[unroll]
        for step in 0..4usize {
            #[unroll]
            for pair in 0..steps {
                let at = comptime!(pair / 4 * PIECE)
                    + swizzled(16 * step + lane % 16, comptime!(pair % 4 * 2) + lane / 16);
                multiply_pair(weights[step], load_matrices(values + (16 * at) as u32, ".trans"), sums, pair);
            }
        }
    }
}

/// [`mix`] for the one or two pieces whose `count` sums start at `at`.
#[cube]
fn mix_pieces<N: Size>(
    weights: &Array<Quad>,
    values: u32,
    sums: &mut Array<f32>,
    #[comptime] at: usize,
    #[comptime] count: usize,
) {
    let mut before = Vector::<f32, N>::new(0.0f32);
    #[unroll]
    for index in 0..count {
        before.insert(index, sums[at + index]);
    }
    let mut after = Vector::<f32, N>::new(0.0f32);
    let before = read::<Vector<f32, N>>(before);
    value_product::<N>(&mut after, before, values, weights[0], weights[1], weights[2], weights[3], count);
    #[unroll]
    for index in 0..count {
        sums[at + index] = after.extract(index);
    }
}

#[cube]
fn load_matrices(address: u32, #[comptime] transpose: &str) -> Quad {
    let out: Quad;
    gpu_asm!("ldmatrix.sync.aligned.m8n8.x4{transpose}.shared.b16 {out}, [{address}];", out = out(_) out, address = in(_) read::<u32>(address));
    out
}

#[cube]
fn multiply_pair(a: Quad, b: Quad, sums: &mut Array<f32>, #[comptime] pair: usize) {
    #[unroll]
    for which in 0..2usize {
        add_product(a, b, which, sums, comptime!(2 * pair + which));
    }
}

// Each product is one statement, from the first fence to the final wait, so that nothing touches its
// registers meanwhile. `gpu_asm!` cannot take text built from the number of steps.

/// Queries come from shared memory: CUDA 13.0 overwrites a register operand that is live across a loop.
#[cube]
#[allow(unused_variables)]
fn score_product(product: &mut Sums, queries: u32, keys: u32, #[comptime] steps: usize) {
    intrinsic!(|scope| {
        let step = |step: usize| {
            let offset = step / 4 * PIECE + step % 4 * 2;
            let mode = if step == 0 { "replace" } else { "add" };
            format!(
                "{}{}{} $0, a, b, {mode}, 1, 1, 0, 0;\n",
                describe("a", "$1", offset),
                describe("b", "$2", offset),
                wgmma(64)
            )
        };
        BuildAsmExpand::new(statement("", (0..steps).map(step).collect()))
            .push_output(scope, &*product, RegSpec::Inferred)
            .push_input(scope, queries, InputKind::In, RegSpec::Inferred)
            .push_input(scope, keys, InputKind::In, RegSpec::Inferred)
            .register(scope);
    })
}

#[cube]
#[allow(unused_variables)]
fn value_product<N: Size>(
    after: &mut Vector<f32, N>,
    before: Vector<f32, N>,
    values: u32,
    first: Quad,
    second: Quad,
    third: Quad,
    fourth: Quad,
    #[comptime] count: usize,
) {
    intrinsic!(|scope| {
        // `$1` is the next `count` registers, which no one instruction can copy.
        let copies: String =
            (0..count).map(|register| format!("mov.f32 %{register}, %{};\n", register + count)).collect();
        let step = |step: usize| {
            format!(
                "{}{} $0, ${}, b, add, 1, 1, 1;\n",
                describe("b", "$2", 16 * 8 * step),
                wgmma(2 * count),
                3 + step
            )
        };
        let asm = BuildAsmExpand::new(statement(&format!("/* $1 */ {copies}"), (0..4).map(step).collect()))
            .push_output(scope, &*after, RegSpec::Inferred)
            .push_input(scope, before, InputKind::In, RegSpec::Inferred)
            .push_input(scope, values, InputKind::In, RegSpec::Inferred);
        let push = |asm: BuildAsmExpand, operand: NativeExpand<Quad>| {
            asm.push_input(
                scope,
                NativeExpand::<Quad>::from(operand.read_value(scope)),
                InputKind::In,
                RegSpec::Inferred,
            )
        };
        [first, second, third, fourth].into_iter().fold(asm, push).register(scope);
    })
}

fn wgmma(columns: usize) -> String {
    format!("wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.bf16.bf16")
}

/// Sets a descriptor for the tile `offset` quads past an address: 1,024 bytes between groups of 8 rows,
/// with the 128-byte swizzle, and a piece between groups of 64 columns.
fn describe(descriptor: &str, address: &str, offset: usize) -> String {
    let (leading, upper) = (PIECE << 16, SWIZZLED_ROWS);
    format!(
        "bfe.u32 low, {address}, 4, 14; add.u32 low, low, {}; mov.b64 {descriptor}, {{low, {upper}}};\n",
        offset + leading
    )
}

fn statement(setup: &str, products: String) -> String {
    let start = "{ .reg .b32 low; .reg .b64 a, b; .reg .pred add, replace; setp.eq.u32 add, 0, 0; setp.ne.u32 replace, 0, 0;";
    format!(
        "{start}\n{setup}wgmma.fence.sync.aligned;\n{products}wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }}"
    )
}
