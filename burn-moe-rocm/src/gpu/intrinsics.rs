//! Single instructions of AMD and NVIDIA that CubeCL does not offer, or not on both.

use cubecl::prelude::*;

use super::lowering::amd_instruction;

/// How a kernel reaches the byte-permute and dot-product instructions that CubeCL does not offer on every device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dialect {
    /// LLVM's AMDGPU intrinsics.
    Amd,
    /// Inline PTX, which needs NVRTC.
    Ptx,
    /// CubeCL's own operations only.
    Portable,
}

impl Dialect {
    /// Whether memory can be read at another vector width than it was declared with. SPIR-V's cannot.
    pub fn recasts(self) -> bool {
        self != Self::Portable
    }
}

/// The selectors with which [`permute`] joins the high halves of its two words.
pub const HIGH_HALVES: u32 = 0x0706_0302;

/// Byte permute. Each byte of `selectors`, from 0 to 7, is replaced by that one of the eight bytes of `low` and then
/// `high`.
#[cube]
pub fn permute(low: u32, high: u32, selectors: u32, #[comptime] dialect: Dialect) -> u32 {
    let mut picked = 0u32;
    if comptime!(dialect == Dialect::Amd) {
        picked = v_perm(high, low, selectors);
    } else if comptime!(dialect == Dialect::Ptx) {
        let pairs = selectors | (selectors >> 4);
        picked = prmt(low, high, (pairs & 0xff) | ((pairs >> 8) & 0xff00));
    } else {
        #[unroll]
        for byte in 0..4u32 {
            let selector = selectors >> (8 * byte);
            picked |= ((select(selector & 4 == 0, low, high) >> (8 * (selector & 3))) & 255) << (8 * byte);
        }
    }
    picked
}

/// NVIDIA's form of [`permute`], whose selectors are the four lowest half bytes.
#[cube]
#[allow(unused_assignments, reason = "the assembly writes it")]
pub fn prmt(low: u32, high: u32, selectors: u32) -> u32 {
    // A mutable variable would reach the assembly as its address, so the words are copied.
    let mut words = Vector::<u32, Const<2>>::new(low);
    words.insert(1usize, high);
    let (low, high) = (words.extract(0usize), words.extract(1usize));
    let selectors = Vector::<u32, Const<2>>::new(selectors).extract(0usize);
    let mut picked = 0u32;
    gpu_asm!("prmt.b32 {}, {}, {}, {};", out(_) picked, in(_) low, in(_) high, in(_) selectors, options(pure, nomem));
    picked
}

/// `value`, in a form that NVIDIA's assembler takes to differ between lanes, and so keeps in a register. A `prmt` has
/// room for one constant, and the assembler would copy a second into a register before each.
#[cube]
#[allow(unused_assignments, reason = "the assembly writes it")]
pub fn in_register(#[comptime] value: u32) -> u32 {
    let mut before = 0u32;
    let mut after = 0u32;
    gpu_asm!("mov.b32 {}, %%lanemask_lt;", out(_) before, options(pure, nomem));
    gpu_asm!("mov.b32 {}, %%lanemask_gt;", out(_) after, options(pure, nomem));
    (before & after) | value
}

/// `sum` plus the dot product of two words of four signed bytes.
#[cube]
pub fn dot4(a: u32, b: u32, sum: i32, #[comptime] dialect: Dialect) -> i32 {
    if comptime!(dialect == Dialect::Amd) {
        v_dot4(a, b, sum)
    } else {
        dp4a(i32::reinterpret(a), i32::reinterpret(b), sum)
    }
}

/// `eˣ` for a softmax, which needs neither subnormal results nor the last bits of very small ones.
#[cube]
pub fn quick_exp(x: f32, #[comptime] dialect: Dialect) -> f32 {
    let mut power = x;
    if comptime!(dialect == Dialect::Ptx) {
        let exponent = power * std::f32::consts::LOG2_E;
        gpu_asm!("ex2.approx.ftz.f32 {}, {};", out(_) power, in(_) exponent, options(pure, nomem));
    } else {
        power = power.exp();
    }
    power
}

/// SiLU by NVIDIA's approximate instructions, for results that are rounded to 16 bits.
#[cube]
#[allow(unused_assignments, reason = "the assembly writes it")]
pub fn quick_silu(x: f32) -> f32 {
    let divisor = 1.0 + quick_exp(-x, Dialect::Ptx);
    let mut sigmoid = 0.0f32;
    gpu_asm!("rcp.approx.ftz.f32 {}, {};", out(_) sigmoid, in(_) divisor, options(pure, nomem));
    x * sigmoid
}

#[cube]
#[allow(unused_variables, reason = "only the expansion has a body")]
fn v_perm(high: u32, low: u32, selectors: u32) -> u32 {
    intrinsic!(|scope| perm::register(scope, [high, low, selectors].map(|word| word.read_value(scope))).into())
}

#[cube]
#[allow(unused_variables, reason = "only the expansion has a body")]
fn v_dot4(a: u32, b: u32, sum: i32) -> i32 {
    intrinsic!(|scope| sdot4::register(scope, [a.read_value(scope), b.read_value(scope), sum.read_value(scope)]).into())
}

amd_instruction!(perm, "moe.perm", |ctx, rewriter, operands| ("llvm.amdgcn.perm", operands.to_vec()));

amd_instruction!(sdot4, "moe.sdot4", |ctx, rewriter, [a, b, sum]| {
    let saturate = insert_bool_const(ctx, rewriter, false);
    ("llvm.amdgcn.sdot4", vec![a, b, sum, saturate])
});
