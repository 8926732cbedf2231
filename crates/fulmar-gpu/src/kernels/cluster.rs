//! Gathers floats from the `parts` workgroups of a cluster in the shared memory of its first. More than one
//! takes Hopper.

use super::primitives::read;
use cubecl::prelude::*;

/// Counts the bytes that have arrived, which is much faster than a barrier that orders memory.
#[derive(CubeType)]
pub struct Mailbox {
    counter: Shared<[u32]>,
}

#[cube]
impl Mailbox {
    /// For `count` floats in all. Every unit must call this, and then [`Mailbox::ready`].
    pub fn open(#[comptime] count: usize, #[comptime] parts: usize) -> Mailbox {
        let counter = Shared::<[u32]>::new_aligned_slice(2usize, 8usize);
        if comptime!(parts > 1) {
            let bytes = comptime!(4 * count);
            if UNIT_POS == 0 {
                gpu_asm!(
                    "mbarrier.init.b64 [{at}], 1; mbarrier.arrive.expect_tx.b64 _, [{at}], {bytes};",
                    "fence.mbarrier_init.release.cluster;",
                    at = in(_) &counter[0],
                );
            }
            gpu_asm!("barrier.cluster.arrive.relaxed;");
        }
        Mailbox { counter }
    }

    /// Waits until the first workgroup can receive.
    pub fn ready(&self, #[comptime] parts: usize) {
        if comptime!(parts > 1) {
            gpu_asm!("barrier.cluster.wait;");
        }
    }

    pub fn post(&self, memory: &mut Shared<[f32]>, index: usize, value: f32, #[comptime] parts: usize) {
        if comptime!(parts > 1) {
            gpu_asm!(
                "{{ .reg .u64 to, counter; mapa.u64 to, {to}, 0; mapa.u64 counter, {counter}, 0;",
                "st.async.weak.mbarrier::complete_tx::bytes.f32 [to], {value}, [counter]; }}",
                to = in(_) &memory[index], counter = in(_) &self.counter[0], value = in(_) read::<f32>(value),
            );
        } else {
            memory[index] = value;
        }
    }

    /// Every unit must call it. Those of the first workgroup that pass `reads` then see all the floats.
    pub fn collect(&self, reads: bool, #[comptime] parts: usize) {
        if comptime!(parts == 1) {
            sync_cube();
        } else if reads {
            gpu_asm!(
                "{{ .reg .pred full; again: mbarrier.try_wait.parity.acquire.cluster.b64 full, [{at}], 0;",
                "@!full bra again; }}",
                at = in(_) &self.counter[0],
            );
        }
    }
}
