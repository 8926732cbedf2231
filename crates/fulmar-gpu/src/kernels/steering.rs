//! Statements that do nothing, but keep a compiler from moving work to where it costs more.

use super::{Quad, primitives::read};
use cubecl::prelude::*;

/// A value that the assembler must have ready by this point, for a store that never happens. PTX only.
#[cube]
pub fn pinned(words: Quad) -> Quad {
    gpu_asm!(
        "{{ .reg .pred p; setp.eq.u32 p, {one}, 16; @p st.volatile.shared.v4.u32 [{one}], {words}; }}",
        one = in(_) read::<u32>(CUBE_COUNT_Z), words = in(_) read::<Quad>(words),
    );
    words
}

/// Keeps the assembler from moving earlier work past this point, with a branch that is always taken.
/// CUDA 13.0 would otherwise put unpacking in among `wgmma`'s products and wait for each, or put off loads. PTX only.
#[cube]
pub fn fence_registers() {
    gpu_asm!(
        "{{ .reg .pred p; setp.eq.u32 p, {one}, 1; @p bra.uni ready; nanosleep.u32 1; ready: }}",
        one = in(_) read::<u32>(CUBE_COUNT_Z),
    );
}

/// Keeps loads from a buffer ahead of the next barrier, through a write that never happens. NVIDIA's Vulkan
/// compiler otherwise puts them off until their values are needed.
#[cube]
pub fn hurry<T: CubePrimitive>(buffer: &mut [T]) {
    if CUBE_POS_Z == 1 {
        buffer[0] = buffer[1];
    }
}
