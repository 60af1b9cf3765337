//! The vector ALU's integer and bit operations.

use super::Op;

macro_rules! bitwise {
    ($s:literal, $t:ty) => {
        table! {
            concat!("mov_", $s) => (a: $t) -> $t = a;
            concat!("cndmask_", $s) => (a: $t, b: $t, take_b: bool) -> $t = if take_b { b } else { a };
            concat!("not_", $s) => (a: $t) -> $t = !a;
            concat!("and_", $s) => (a: $t, b: $t) -> $t = a & b;
            concat!("or_", $s) => (a: $t, b: $t) -> $t = a | b;
            concat!("xor_", $s) => (a: $t, b: $t) -> $t = a ^ b;
            concat!("lshlrev_", $s) => (by: $t, a: $t) -> $t = a << (by % (<$t>::BITS as $t));
            concat!("lshrrev_", $s) => (by: $t, a: $t) -> $t = a >> (by % (<$t>::BITS as $t));
        }
    };
}

macro_rules! arithmetic {
    ($s:literal, $t:ty) => {
        table! {
            concat!("add_", $s) => (a: $t, b: $t) -> $t = a.wrapping_add(b);
            concat!("sub_", $s) => (a: $t, b: $t) -> $t = a.wrapping_sub(b);
            concat!("subrev_", $s) => (a: $t, b: $t) -> $t = b.wrapping_sub(a);
            concat!("add_", $s, "+clamp") => (a: $t, b: $t) -> $t = a.saturating_add(b);
            concat!("sub_", $s, "+clamp") => (a: $t, b: $t) -> $t = a.saturating_sub(b);
            concat!("subrev_", $s, "+clamp") => (a: $t, b: $t) -> $t = b.saturating_sub(a);
            concat!("min_", $s) => (a: $t, b: $t) -> $t = a.min(b);
            concat!("max_", $s) => (a: $t, b: $t) -> $t = a.max(b);
            concat!("min3_", $s) => (a: $t, b: $t, c: $t) -> $t = a.min(b).min(c);
            concat!("max3_", $s) => (a: $t, b: $t, c: $t) -> $t = a.max(b).max(c);
            concat!("minmax_", $s) => (a: $t, b: $t, c: $t) -> $t = a.min(b).max(c);
            concat!("maxmin_", $s) => (a: $t, b: $t, c: $t) -> $t = a.max(b).min(c);
            concat!("med3_", $s) => (a: $t, b: $t, c: $t) -> $t = c.clamp(a.min(b), a.max(b));
        }
    };
}

pub const TABLES: &[&[Op]] = &[
    bitwise!("b16", u16),
    bitwise!("b32", u32),
    arithmetic!("u16", u16),
    arithmetic!("i16", i16),
    arithmetic!("u32", u32),
    arithmetic!("i32", i32),
    OTHERS,
];

const OTHERS: &[Op] = table! {
    "mov_b64" => (a: u64) -> u64 = a;
    "accvgpr_read_b32|accvgpr_write_b32|accvgpr_mov_b32" => (a: u32) -> u32 = a;
    "cvt_u32_u16" => (a: u16) -> u32 = u32::from(a);

    "add_co_u32" => (a: u32, b: u32) -> (u32, bool) = a.overflowing_add(b);
    "sub_co_u32" => (a: u32, b: u32) -> (u32, bool) = a.overflowing_sub(b);
    "subrev_co_u32" => (a: u32, b: u32) -> (u32, bool) = b.overflowing_sub(a);
    "add_co_ci_u32|addc_co_u32" => (a: u32, b: u32, c: bool) -> (u32, bool) = a.carrying_add(b, c);
    "sub_co_ci_u32|subb_co_u32" => (a: u32, b: u32, c: bool) -> (u32, bool) = a.borrowing_sub(b, c);
    "subrev_co_ci_u32|subbrev_co_u32" => (a: u32, b: u32, c: bool) -> (u32, bool) = b.borrowing_sub(a, c);
    "add3_u32" => (a: u32, b: u32, c: u32) -> u32 = a.wrapping_add(b).wrapping_add(c);
    "xad_u32" => (a: u32, b: u32, c: u32) -> u32 = (a ^ b).wrapping_add(c);

    "mul_lo_u16" => (a: u16, b: u16) -> u16 = a.wrapping_mul(b);
    "mul_lo_u32" => (a: u32, b: u32) -> u32 = a.wrapping_mul(b);
    "mul_hi_u32" => (a: u32, b: u32) -> u32 = (unsigned_product(a, b) >> 32) as u32;
    "mul_hi_i32" => (a: i32, b: i32) -> i32 = (signed_product(a, b) >> 32) as i32;
    "mul_u32_u24" => (a: u32, b: u32) -> u32 = u24(a).wrapping_mul(u24(b));
    "mul_i32_i24" => (a: i32, b: i32) -> i32 = i24(a).wrapping_mul(i24(b));
    "mul_hi_u32_u24" => (a: u32, b: u32) -> u32 = (unsigned_product(u24(a), u24(b)) >> 32) as u32;
    "mul_hi_i32_i24" => (a: i32, b: i32) -> i32 = (signed_product(i24(a), i24(b)) >> 32) as i32;
    "mad_u16|mad_i16" => (a: u16, b: u16, c: u16) -> u16 = a.wrapping_mul(b).wrapping_add(c);
    "mad_legacy_u16" => (a: u16, b: u16, c: u16) -> u32 = u32::from(a.wrapping_mul(b).wrapping_add(c));
    "mad_u32_u16" => (a: u16, b: u16, c: u32) -> u32 = (u32::from(a) * u32::from(b)).wrapping_add(c);
    "mad_i32_i16" => (a: i16, b: i16, c: i32) -> i32 = (i32::from(a) * i32::from(b)).wrapping_add(c);
    "mad_u32_u24" => (a: u32, b: u32, c: u32) -> u32 = u24(a).wrapping_mul(u24(b)).wrapping_add(c);
    "mad_i32_i24" => (a: i32, b: i32, c: i32) -> i32 = i24(a).wrapping_mul(i24(b)).wrapping_add(c);
    "mad_u64_u32|mad_co_u64_u32" => (a: u32, b: u32, c: u64) -> (u64, bool) = unsigned_product(a, b).overflowing_add(c);
    "mad_i64_i32|mad_co_i64_i32" => (a: i32, b: i32, c: i64) -> (i64, bool) = add_65_bits(signed_product(a, b), c);

    "dot4_i32_i8|dot4c_i32_i8" => (a: u32, b: u32, c: i32) -> i32 = dot4(a, b, c);

    "ashrrev_i16" => (by: u16, a: i16) -> i16 = a >> (by % 16);
    "ashrrev_i32" => (by: u32, a: i32) -> i32 = a.wrapping_shr(by);
    "lshlrev_b64" => (by: u32, a: u64) -> u64 = a.wrapping_shl(by);
    "lshrrev_b64" => (by: u32, a: u64) -> u64 = a.wrapping_shr(by);
    "ashrrev_i64" => (by: u32, a: i64) -> i64 = a.wrapping_shr(by);
    "lshl_or_b32" => (a: u32, by: u32, c: u32) -> u32 = a.wrapping_shl(by) | c;
    "lshl_add_u32" => (a: u32, by: u32, c: u32) -> u32 = a.wrapping_shl(by).wrapping_add(c);
    "lshl_add_u64" => (a: u64, by: u32, c: u64) -> u64 = (a << (by % 8)).wrapping_add(c);
    "add_lshl_u32" => (a: u32, b: u32, by: u32) -> u32 = a.wrapping_add(b).wrapping_shl(by);
    "alignbit_b32" => (high: u32, low: u32, by: u32) -> u32 = (join(high, low) >> (by % 32)) as u32;
    "perm_b32" => (high: u32, low: u32, selectors: u32) -> u32 = select_bytes(join(high, low), selectors);

    "and_or_b32" => (a: u32, b: u32, c: u32) -> u32 = (a & b) | c;
    "or3_b32" => (a: u32, b: u32, c: u32) -> u32 = a | b | c;
    "xor3_b32" => (a: u32, b: u32, c: u32) -> u32 = a ^ b ^ c;
    "bcnt_u32_b32" => (a: u32, b: u32) -> u32 = a.count_ones().wrapping_add(b);
    "bfrev_b32" => (a: u32) -> u32 = a.reverse_bits();
    "bfi_b32" => (mask: u32, a: u32, b: u32) -> u32 = (mask & a) | (!mask & b);
    "bfe_u32" => (a: u32, at: u32, width: u32) -> u32 = a.wrapping_shr(at) & ones(width % 32);
    "bfe_i32" => (a: i32, at: u32, width: u32) -> i32 = extend_sign(a.wrapping_shr(at), width % 32);
};

#[inline(always)]
pub fn unsigned_product(a: u32, b: u32) -> u64 {
    u64::from(a) * u64::from(b)
}

#[inline(always)]
pub fn signed_product(a: i32, b: i32) -> i64 {
    i64::from(a) * i64::from(b)
}

/// The flag is the top bit of the 65-bit sum.
#[inline(always)]
fn add_65_bits(a: i64, b: i64) -> (i64, bool) {
    (a.wrapping_add(b), a.saturating_add(b) < 0)
}

#[inline(always)]
fn u24(a: u32) -> u32 {
    a & 0xff_ffff
}

#[inline(always)]
fn i24(a: i32) -> i32 {
    (a << 8) >> 8
}

#[inline(always)]
fn join(high: u32, low: u32) -> u64 {
    (u64::from(high) << 32) | u64::from(low)
}

/// The low `width` bits, for any width.
#[inline(always)]
pub fn ones(width: u32) -> u32 {
    !u32::MAX.unbounded_shl(width)
}

/// The low `width` bits as a signed number, for any width.
#[inline(always)]
pub fn extend_sign(a: i32, width: u32) -> i32 {
    let unused = 32_u32.saturating_sub(width);
    a.unbounded_shl(unused).unbounded_shr(unused)
}

/// A search for a bit gives −1 when there is none.
#[inline(always)]
pub fn found(position: u32, width: u32) -> u32 {
    if position == width { u32::MAX } else { position }
}

#[inline(always)]
fn dot4(a: u32, b: u32, c: i32) -> i32 {
    let product = |at: u32| i32::from((a >> at) as i8) * i32::from((b >> at) as i8);
    c.wrapping_add(product(0) + product(8) + product(16) + product(24))
}

/// Each byte of `selectors` picks one of eight bytes, the sign of one of four 16-bit words, 0x00 or 0xFF.
#[inline(always)]
fn select_bytes(bytes: u64, selectors: u32) -> u32 {
    u32::from_le_bytes(selectors.to_le_bytes().map(|selector| match selector {
        0..8 => (bytes >> (8 * selector)) as u8,
        8..12 => ((bytes >> (16 * (selector - 8) + 15)) & 1) as u8 * 0xff,
        12 => 0,
        _ => 0xff,
    }))
}
