//! The SIMD instruction set of the CPU's code.

use std::sync::LazyLock;

use pulp::Arch;

/// The processor's best instruction set. `BURN_MOE_NO_AVX512` in the environment limits it to AVX2.
pub fn best() -> Arch {
    static BEST: LazyLock<Arch> = LazyLock::new(|| match Arch::new() {
        #[cfg(target_arch = "x86_64")]
        Arch::V4(wide) if std::env::var_os("BURN_MOE_NO_AVX512").is_some() => Arch::V3(*wide),
        arch => arch,
    });
    *BEST
}
