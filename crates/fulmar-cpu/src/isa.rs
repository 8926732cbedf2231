//! The choice of instruction set.

use fulmar_core::{Layout, Op, Plan};
use std::{fmt, str::FromStr};

/// A set of kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isa {
    /// AVX-512 with VNNI and BF16: Zen 4, Sapphire Rapids and later.
    Avx512Bf16,
    /// AVX-512 with VNNI: Cascade Lake, Ice Lake and later.
    Avx512,
    /// AVX2 with AVX-VNNI: Alder Lake and later.
    Avx2Vnni,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// NEON with dot products: ARMv8.2 and later.
    Neon,
    /// Any processor.
    Portable,
}

/// Evaluates to `Some(body)`, with `s` as the instruction set's [`Simd`](crate::simd::Simd), if this
/// processor has it.
macro_rules! with_simd {
    ($isa:expr, |$s:pat_param| $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Bf16 => crate::simd::avx512::Avx512::<true>::detect().map(|$s| $body),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => crate::simd::avx512::Avx512::<false>::detect().map(|$s| $body),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2Vnni => crate::simd::avx2::Avx2::<true>::detect().map(|$s| $body),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => crate::simd::avx2::Avx2::<false>::detect().map(|$s| $body),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => crate::simd::neon::Neon::detect().map(|$s| $body),
            Isa::Portable => Some(crate::simd::portable::Portable).map(|$s| $body),
            _ => None,
        }
    };
}
pub(crate) use with_simd;

impl Isa {
    /// Fastest first.
    const ALL: [Self; 6] =
        [Self::Avx512Bf16, Self::Avx512, Self::Avx2Vnni, Self::Avx2, Self::Neon, Self::Portable];

    /// Those that this processor has, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|isa| with_simd!(isa, |_| ()).is_some())
    }

    /// A router turns the smallest error before it into other experts, so a mixture whose experts were
    /// not quantised does without products that round to bf16. A drafter has no say, as it must not change
    /// a reply.
    pub(crate) fn for_plan(self, plan: &Plan) -> Self {
        let exact =
            |op: &Op| matches!(op, Op::Experts(all) if matches!(all.up.weights.layout, Layout::Float(_)));
        let [own, _] = plan.stages(false);
        if self == Self::Avx512Bf16 && plan.ops[own].iter().any(exact) { Self::Avx512 } else { self }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Avx512Bf16 => "avx512-bf16",
            Self::Avx512 => "avx512",
            Self::Avx2Vnni => "avx2-vnni",
            Self::Avx2 => "avx2",
            Self::Neon => "neon",
            Self::Portable => "portable",
        })
    }
}

impl FromStr for Isa {
    type Err = String;

    /// Accepts only a set that this processor has.
    fn from_str(name: &str) -> Result<Self, String> {
        Self::available().find(|isa| isa.to_string().eq_ignore_ascii_case(name.trim())).ok_or_else(|| {
            let names: Vec<_> = Self::available().map(|isa| isa.to_string()).collect();
            format!("this processor has no `{name}` kernels; choose one of {}", names.join(", "))
        })
    }
}
