//! The operand forms and encodings, one or two instructions for each.

use half::f16;

use super::{registers, uniform};
use crate::{
    ops::widen,
    settings::Family::{self, Cdna, Rdna2, Rdna3, Rdna4},
};

fn halves(low: f32, high: f32) -> u32 {
    u32::from(f16::from_f32(low).to_bits()) | (u32::from(f16::from_f32(high).to_bits()) << 16)
}

/// What `text` leaves in `v2`, which starts as 100 in every lane.
fn by_lane(family: Family, text: &str) -> Vec<u32> {
    registers(family, text, &[vec![100; family.lanes()]]).remove(0)
}

fn expected(lanes: u32, value: impl Fn(u32) -> u32) -> Vec<u32> {
    (0..lanes).map(value).collect()
}

#[test]
fn every_f16_widens_as_in_the_half_crate() {
    for bits in 0..=u16::MAX {
        let (ours, theirs) = (widen(bits), f16::from_bits(bits).to_f32());
        assert!(ours.to_bits() == theirs.to_bits() || (ours.is_nan() && theirs.is_nan()), "{bits:#x}");
    }
}

#[test]
fn fma_rounds_once() {
    let a = 1.0_f32 + f32::EPSILON;
    let [error, ..] = uniform(Rdna3, "v_fma_f32 v2, v2, v2, -v3", [a.to_bits(), (a * a).to_bits()]);
    assert_eq!(f32::from_bits(error), f32::EPSILON * f32::EPSILON);
}

#[test]
fn carries_cross_words_in_both_alus() {
    let vector = "v_add_co_u32_e32 v2, vcc, 1, v2
                  v_addc_co_u32_e32 v3, vcc, 0, v3, vcc";
    assert_eq!(uniform(Cdna, vector, [u32::MAX, 7]), [0, 8]);
    let scalar = "s_add_co_u32 s4, -1, 2
                  s_add_co_ci_u32 s5, 7, 0
                  v_mad_co_u64_u32 v[2:3], null, v2, v3, s[4:5]";
    assert_eq!(uniform(Rdna4, scalar, [1 << 16, 1 << 17]), [1, 10]);
}

#[test]
fn the_extreme_integers_come_from_reversed_bits_and_magnitudes() {
    let text = "v_bfrev_b32_e32 v2, -2
                s_abs_i32 s4, 0x80000000
                s_abs_i32 s5, -7
                v_mov_b32_e32 v3, s4
                v_mov_b32_e32 v4, s5";
    assert_eq!(uniform(Cdna, text, [0; 3]), [0x7fff_ffff, 0x8000_0000, 7]);
}

#[test]
fn both_halves_of_a_dual_instruction_read_before_either_writes() {
    assert_eq!(uniform(Rdna3, "v_dual_mov_b32 v2, v3 :: v_dual_mov_b32 v3, v2", [1, 2]), [2, 1]);
}

#[test]
fn a_16_bit_result_keeps_the_other_half_except_on_cdna() {
    let before = [halves(1.0, 2.0), halves(3.0, 4.0)];
    assert_eq!(uniform(Rdna3, "v_add_f16_e32 v2.h, v2.l, v3.h", before)[0], halves(1.0, 5.0));
    assert_eq!(uniform(Rdna2, "v_add_f16_e32 v2, 0.5, v3", before)[0], halves(3.5, 2.0));
    assert_eq!(uniform(Cdna, "v_add_f16_e32 v2, 0.5, v3", before)[0], halves(3.5, 0.0));
}

#[test]
fn sdwa_selects_bytes_and_words() {
    let text = "v_add_u32_sdwa v2, sext(v2), v3 dst_sel:WORD_1 dst_unused:UNUSED_PAD src0_sel:BYTE_1 src1_sel:WORD_1";
    assert_eq!(uniform(Cdna, text, [0x1234_fe56, 0x0007_9999])[0], 5 << 16);
}

#[test]
fn packed_and_mixed_operations_select_their_halves() {
    let before = [halves(1.0, 2.0), halves(3.0, 5.0)];
    let crossed = "v_pk_add_f16 v2, v2, v3 op_sel:[1,0] op_sel_hi:[0,1] neg_hi:[0,1]";
    assert_eq!(uniform(Rdna3, crossed, before)[0], halves(5.0, -4.0));
    let mixed = "v_fma_mix_f32 v2, v2, -v3, 0.5 op_sel:[1,0,0] op_sel_hi:[1,1,0]";
    assert_eq!(f32::from_bits(uniform(Rdna3, mixed, before)[0]), -5.5);
    let pair = uniform(Cdna, "v_pk_mul_f32 v[2:3], v[2:3], 4.0 op_sel_hi:[1,0]", [1.0, 3.0].map(f32::to_bits));
    assert_eq!(pair.map(f32::from_bits), [4.0, 12.0]);
}

#[test]
fn inactive_lanes_keep_their_values() {
    let text = "v_cmp_gt_u32_e32 vcc, 40, v0
                s_and_saveexec_b64 s[4:5], vcc
                v_mov_b32_e32 v2, v0
                s_or_b64 exec, exec, s[4:5]";
    assert_eq!(by_lane(Cdna, text), expected(64, |lane| if lane < 40 { lane } else { 100 }));
}

#[test]
fn a_loop_runs_until_its_condition_fails() {
    let text = "s_mov_b32 s4, 0
                v_add_nc_u32_e32 v2, s4, v2
                s_addk_i32 s4, 0xffff
                s_cmpk_gt_i32 s4, 0xfffc
                s_cbranch_scc1 65532";
    assert_eq!(uniform(Rdna3, text, [100]), [94]);
}

#[test]
fn values_move_between_lanes() {
    let shifted = "v_mov_b32_dpp v2, v0 row_shr:1 row_mask:0xf bank_mask:0xf";
    assert_eq!(by_lane(Rdna3, shifted), expected(32, |lane| if lane.is_multiple_of(16) { 100 } else { lane - 1 }));
    let paired = "v_add_nc_u32_dpp v2, v0, v2 quad_perm:[1,0,3,2] row_mask:0xf bank_mask:0xf bound_ctrl:1";
    assert_eq!(by_lane(Rdna3, paired), expected(32, |lane| 100 + (lane ^ 1)));
    let rows = "s_mov_b32 s4, 0x76543210
                v_permlanex16_b32 v2, v0, s4, 0xfedcba98";
    assert_eq!(by_lane(Rdna3, rows), expected(32, |lane| lane ^ 16));
    assert_eq!(by_lane(Cdna, "ds_bpermute_b32 v2, v1, v0 offset:4"), expected(64, |lane| (lane + 1) % 64));
    assert_eq!(by_lane(Cdna, "ds_swizzle_b32 v2, v0 offset:swizzle(SWAP,16)"), expected(64, |lane| lane ^ 16));
    let count = "v_mbcnt_lo_u32_b32 v2, -1, 0
                 v_mbcnt_hi_u32_b32 v2, -1, v2";
    assert_eq!(by_lane(Cdna, count), expected(64, |lane| lane));
}

#[test]
fn cdna_indexes_registers_through_a_mode() {
    let text = "s_set_gpr_idx_on 1, gpr_idx(SRC0)
                v_mov_b32_e32 v2, v3
                s_set_gpr_idx_off
                v_mov_b32_e32 v4, v3";
    assert_eq!(uniform(Cdna, text, [1, 2, 3]), [3, 2, 2]);
}

#[test]
fn narrow_loads_extend_or_fill_half_a_register() {
    let text = "scratch_store_b32 off, v2, off offset:4
                scratch_load_i8 v2, off, off offset:5
                scratch_load_d16_hi_b16 v3, off, off offset:4";
    assert_eq!(uniform(Rdna3, text, [0x1234_8056, 0xaaaa_bbbb]), [0xffff_ff80, 0x8056_bbbb]);
}

#[test]
fn two_addresses_move_two_elements() {
    let text = "ds_store_2addr_b32 v1, v2, v3 offset1:32
                ds_load_2addr_b32 v[2:3], v1 offset0:32";
    assert_eq!(uniform(Rdna3, text, [1, 2]), [2, 1]);
}
