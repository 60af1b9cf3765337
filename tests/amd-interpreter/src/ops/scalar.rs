//! The scalar ALU's integer and bit operations. The flag is SCC. Names come without RDNA4's `_co`.

use super::{
    Op,
    integer::{extend_sign, found, ones, signed_product, unsigned_product},
};

macro_rules! bitwise {
    ($s:literal, $t:ty) => {
        table! {
            concat!("mov_", $s) => (a: $t) -> $t = a;
            concat!("cselect_", $s) => (a: $t, b: $t, scc: bool) -> $t = if scc { a } else { b };
            concat!("not_", $s) => (a: $t) -> ($t, bool) = tested(!a);
            concat!("and_", $s) => (a: $t, b: $t) -> ($t, bool) = tested(a & b);
            concat!("or_", $s) => (a: $t, b: $t) -> ($t, bool) = tested(a | b);
            concat!("xor_", $s) => (a: $t, b: $t) -> ($t, bool) = tested(a ^ b);
            concat!("nand_", $s) => (a: $t, b: $t) -> ($t, bool) = tested(!(a & b));
            concat!("nor_", $s) => (a: $t, b: $t) -> ($t, bool) = tested(!(a | b));
            concat!("xnor_", $s) => (a: $t, b: $t) -> ($t, bool) = tested(!(a ^ b));
            concat!("and_not1_", $s, "|andn2_", $s) => (a: $t, b: $t) -> ($t, bool) = tested(a & !b);
            concat!("or_not1_", $s, "|orn2_", $s) => (a: $t, b: $t) -> ($t, bool) = tested(a | !b);
            concat!("lshl_", $s) => (a: $t, by: u32) -> ($t, bool) = tested(a.wrapping_shl(by));
            concat!("lshr_", $s) => (a: $t, by: u32) -> ($t, bool) = tested(a.wrapping_shr(by));
            concat!("brev_", $s) => (a: $t) -> $t = a.reverse_bits();
            concat!("bitcmp0_", $s) => (a: $t, at: u32) -> bool = a.wrapping_shr(at) & 1 == 0;
            concat!("bitcmp1_", $s) => (a: $t, at: u32) -> bool = a.wrapping_shr(at) & 1 != 0;
            concat!("bitset0_", $s) => (at: u32, a: $t) -> $t = a & !<$t>::wrapping_shl(1, at);
            concat!("bitset1_", $s) => (at: u32, a: $t) -> $t = a | <$t>::wrapping_shl(1, at);
            concat!("bcnt0_i32_", $s) => (a: $t) -> (u32, bool) = tested(a.count_zeros());
            concat!("bcnt1_i32_", $s) => (a: $t) -> (u32, bool) = tested(a.count_ones());
            concat!("ctz_i32_", $s, "|ff1_i32_", $s) => (a: $t) -> u32 = found(a.trailing_zeros(), <$t>::BITS);
        }
    };
}

pub const TABLES: &[&[Op]] = &[bitwise!("b32", u32), bitwise!("b64", u64), OTHERS];

const OTHERS: &[Op] = table! {
    "movk_i32" => (constant: i16) -> i32 = i32::from(constant);
    "addk_i32" => (constant: i16, a: i32) -> (i32, bool) = a.overflowing_add(i32::from(constant));
    "mulk_i32" => (constant: i16, a: i32) -> i32 = a.wrapping_mul(i32::from(constant));

    "add_u32" => (a: u32, b: u32) -> (u32, bool) = a.overflowing_add(b);
    "sub_u32" => (a: u32, b: u32) -> (u32, bool) = a.overflowing_sub(b);
    "add_i32" => (a: i32, b: i32) -> (i32, bool) = a.overflowing_add(b);
    "sub_i32" => (a: i32, b: i32) -> (i32, bool) = a.overflowing_sub(b);
    "addc_u32|add_ci_u32" => (a: u32, b: u32, scc: bool) -> (u32, bool) = a.carrying_add(b, scc);
    "subb_u32|sub_ci_u32" => (a: u32, b: u32, scc: bool) -> (u32, bool) = a.borrowing_sub(b, scc);
    "add_u64" => (a: u64, b: u64) -> u64 = a.wrapping_add(b);
    "sub_u64" => (a: u64, b: u64) -> u64 = a.wrapping_sub(b);
    "lshl1_add_u32" => (a: u32, b: u32) -> (u32, bool) = shift_and_add(a, 1, b);
    "lshl2_add_u32" => (a: u32, b: u32) -> (u32, bool) = shift_and_add(a, 2, b);
    "lshl3_add_u32" => (a: u32, b: u32) -> (u32, bool) = shift_and_add(a, 3, b);
    "lshl4_add_u32" => (a: u32, b: u32) -> (u32, bool) = shift_and_add(a, 4, b);
    "mul_i32" => (a: i32, b: i32) -> i32 = a.wrapping_mul(b);
    "mul_u64" => (a: u64, b: u64) -> u64 = a.wrapping_mul(b);
    "mul_hi_u32" => (a: u32, b: u32) -> u32 = (unsigned_product(a, b) >> 32) as u32;
    "mul_hi_i32" => (a: i32, b: i32) -> i32 = (signed_product(a, b) >> 32) as i32;
    "abs_i32" => (a: i32) -> (i32, bool) = tested(a.wrapping_abs());
    "min_u32" => (a: u32, b: u32) -> (u32, bool) = (a.min(b), a < b);
    "min_i32" => (a: i32, b: i32) -> (i32, bool) = (a.min(b), a < b);
    "max_u32" => (a: u32, b: u32) -> (u32, bool) = (a.max(b), a >= b);
    "max_i32" => (a: i32, b: i32) -> (i32, bool) = (a.max(b), a >= b);

    "ashr_i32" => (a: i32, by: u32) -> (i32, bool) = tested(a.wrapping_shr(by));
    "ashr_i64" => (a: i64, by: u32) -> (i64, bool) = tested(a.wrapping_shr(by));
    "bfe_u32" => (a: u32, field: u32) -> (u32, bool) = tested(a.wrapping_shr(field) & ones(width(field)));
    "bfe_i32" => (a: i32, field: u32) -> (i32, bool) = tested(extend_sign(a.wrapping_shr(field), width(field)));
    "sext_i32_i8" => (a: u32) -> i32 = i32::from(a as i8);
    "sext_i32_i16" => (a: u32) -> i32 = i32::from(a as i16);
    "pack_ll_b32_b16" => (a: u32, b: u32) -> [u16; 2] = [a as u16, b as u16];
    "pack_lh_b32_b16" => (a: u32, b: u32) -> [u16; 2] = [a as u16, (b >> 16) as u16];
    "pack_hl_b32_b16" => (a: u32, b: u32) -> [u16; 2] = [(a >> 16) as u16, b as u16];
    "pack_hh_b32_b16" => (a: u32, b: u32) -> [u16; 2] = [(a >> 16) as u16, (b >> 16) as u16];
};

/// A result, and whether it is other than zero.
fn tested<T: Copy + Default + PartialEq>(value: T) -> (T, bool) {
    (value, value != T::default())
}

fn shift_and_add(a: u32, by: u32, b: u32) -> (u32, bool) {
    let sum = (u64::from(a) << by) + u64::from(b);
    (sum as u32, sum >> 32 != 0)
}

/// A field is described by its offset in the low bits and its width in bits 16 to 22.
fn width(field: u32) -> u32 {
    (field >> 16) & 0x7f
}
