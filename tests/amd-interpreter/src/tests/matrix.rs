//! The matrix instructions against AMD's published layouts.
//!
//! The formulas are the "register to matrix element" mappings of the calculator that `crate::matrix` cites. That module
//! is written from the inverse mappings, so a slip in either shows here.

use half::{bf16, f16};

use super::{registers, try_registers};
use crate::settings::Family::{self, Cdna, Rdna3, Rdna4};

/// The `k` of A and B in one half of a register of a lane. Their other index is `lane % 16`.
fn published_k(family: Family, register: usize, lane: usize, half: usize) -> usize {
    match family {
        Cdna => 4 * (lane / 16) + 2 * register + half,
        Rdna4 => 8 * (register / 2) + 4 * (lane / 16) + 2 * (register % 2) + half,
        _ => 2 * register + half,
    }
}

/// The row of an F32 C or D in a register of a lane. The column is `lane % 16`.
fn published_row(family: Family, register: usize, lane: usize) -> usize {
    match family {
        Cdna => 4 * (lane / 16) + register,
        Rdna4 => 8 * (lane / 16) + register,
        _ => 2 * register + lane / 16,
    }
}

// Small integers with no symmetry, so that every sum is exact, even in F16.

fn a(i: usize, k: usize) -> f32 {
    ((3 * i + 5 * k + i * k) % 17) as f32 - 8.0
}

fn b(k: usize, j: usize) -> f32 {
    ((7 * k + 2 * j + k * k * j) % 19) as f32 - 9.0
}

fn c(i: usize, j: usize) -> f32 {
    (16 * i + j) as f32
}

fn d(i: usize, j: usize) -> f32 {
    c(i, j) + (0..16).map(|k| a(i, k) * b(k, j)).sum::<f32>()
}

fn f16_bits(value: f32) -> u32 {
    u32::from(f16::from_f32(value).to_bits())
}

fn bf16_bits(value: f32) -> u32 {
    u32::from(bf16::from_f32(value).to_bits())
}

fn fill(family: Family, count: usize, word: impl Fn(usize, usize) -> u32) -> Vec<Vec<u32>> {
    (0..count).map(|register| (0..family.lanes()).map(|lane| word(register, lane)).collect()).collect()
}

/// A and then B, in `count` registers each.
fn inputs(family: Family, count: usize, bits: fn(f32) -> u32) -> Vec<Vec<u32>> {
    fill(family, 2 * count, |register, lane| {
        let [low, high] = [0, 1].map(|half| {
            let k = published_k(family, register % count, lane, half);
            bits(if register < count { a(lane % 16, k) } else { b(k, lane % 16) })
        });
        low | (high << 16)
    })
}

/// `text` finds A, B and C from `v2` on, and leaves D in place of C. `TYPE` in it stands for each input type.
fn check(family: Family, input_registers: usize, text: &str) {
    let accumulator = |value: fn(usize, usize) -> f32| {
        let word = |register: usize, lane: usize| value(published_row(family, register, lane), lane % 16).to_bits();
        fill(family, 256 / family.lanes(), word)
    };
    for (name, bits) in [("f16", f16_bits as fn(f32) -> u32), ("bf16", bf16_bits as fn(f32) -> u32)] {
        let before = [inputs(family, input_registers, bits), accumulator(c)].concat();
        let after = registers(family, &text.replace("TYPE", name), &before);
        assert_eq!(after[2 * input_registers..].to_vec(), accumulator(d), "{name}");
    }
}

const RDNA3: &str = "v_wmma_f32_16x16x16_TYPE v[18:25], v[2:9], v[10:17], v[18:25]";

#[test]
fn rdna3_has_the_published_layout() {
    check(Rdna3, 8, RDNA3);
}

#[test]
fn rdna4_has_the_published_layout() {
    check(Rdna4, 4, "v_wmma_f32_16x16x16_TYPE v[10:17], v[2:5], v[6:9], v[10:17]");
}

#[test]
fn cdna3_has_the_published_layout_in_accumulation_registers() {
    let text = "v_mfma_f32_16x16x16_TYPE a[0:3], v[2:3], v[4:5], 0
                v_accvgpr_read_b32 v10, a0
                v_accvgpr_read_b32 v11, a1
                v_accvgpr_read_b32 v12, a2
                v_accvgpr_read_b32 v13, a3
                v_pk_add_f32 v[6:7], v[6:7], v[10:11]
                v_pk_add_f32 v[8:9], v[8:9], v[12:13]";
    check(Cdna, 2, text);
    check(Cdna, 2, "v_mfma_f32_16x16x16_TYPE v[6:9], v[2:3], v[4:5], v[6:9]");
}

#[test]
fn f16_accumulators_have_the_published_layouts() {
    let padded = |value: fn(usize, usize) -> f32| {
        fill(Rdna3, 8, |register, lane| f16_bits(value(published_row(Rdna3, register, lane), lane % 16)))
    };
    let text = "v_wmma_f16_16x16x16_f16 v[18:25], v[2:9], v[10:17], v[18:25]";
    assert_eq!(registers(Rdna3, text, &[inputs(Rdna3, 8, f16_bits), padded(c)].concat()).split_off(16), padded(d));

    let packed = |value: fn(usize, usize) -> f32| {
        fill(Rdna4, 4, |register, lane| {
            let row = 8 * (lane / 16) + 2 * register;
            f16_bits(value(row, lane % 16)) | (f16_bits(value(row + 1, lane % 16)) << 16)
        })
    };
    let text = "v_wmma_f16_16x16x16_f16 v[10:13], v[2:5], v[6:9], v[10:13]";
    assert_eq!(registers(Rdna4, text, &[inputs(Rdna4, 4, f16_bits), packed(c)].concat()).split_off(8), packed(d));
}

#[test]
fn a_matrix_instruction_needs_every_lane_and_on_rdna3_both_copies() {
    let text = RDNA3.replace("TYPE", "f16");
    let mut before = inputs(Rdna3, 8, f16_bits);
    let message = try_registers(Rdna3, &format!("s_mov_b32 exec_lo, 0xffff\n{text}"), &before).unwrap_err();
    assert!(message.contains("inactive lanes"), "{message}");
    before[3][20] ^= 1;
    let message = try_registers(Rdna3, &text, &before).unwrap_err();
    assert!(message.contains("two halves"), "{message}");
}
