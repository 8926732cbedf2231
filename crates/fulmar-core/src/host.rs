//! Speed for plain code that runs on the host, whatever the device.

use rayon::{ThreadPool, ThreadPoolBuilder, prelude::*};
use std::sync::LazyLock;

/// Waking more threads than this would take longer than a step's work.
const MOST_THREADS: usize = 16;

/// Not rayon's global pool, whose threads may all be a library user's, and waiting for replies.
static POOL: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
    let threads = std::thread::available_parallelism().ok()?.get().min(MOST_THREADS);
    let builder = ThreadPoolBuilder::new().num_threads(threads).thread_name(|_| "fulmar-host".into());
    // Grammars recurse over their schemas.
    builder.stack_size(32 << 20).build().ok()
});

/// Maps a step's items in parallel, in order. Each should take microseconds or more.
pub fn map<T: Send, R: Send>(items: Vec<T>, work: impl Fn(T) -> R + Send + Sync) -> Vec<R> {
    match (items.len() > 1).then(|| POOL.as_ref()).flatten() {
        Some(pool) => pool.install(|| items.into_par_iter().with_max_len(1).map(work).collect()),
        None => items.into_iter().map(work).collect(),
    }
}

/// Lets whatever is inlined into `body`, an `#[inline(always)]` closure, use AVX-512 or AVX2 if the
/// processor has it. No result changes.
#[inline(always)]
pub fn vectorised<R>(body: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512vl") && is_x86_feature_detected!("avx512bw") {
        #[target_feature(enable = "avx512vl,avx512bw")]
        fn with_avx512<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the processor has them.
        return unsafe { with_avx512(body) };
    } else if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the processor has it.
        return unsafe { with_avx2(body) };
    }
    body()
}
