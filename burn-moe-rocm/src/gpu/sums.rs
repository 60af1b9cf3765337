//! Sums in a fixed order.
//!
//! Lanes exchange values within runs whose length the kernel chooses. CubeCL's own reductions span the hardware's
//! subgroup, whose width a Vulkan driver may choose anew for each kernel.

use cubecl::prelude::*;

use super::launch::{CHUNK, Chunk};

/// `sum + a·b`, term by term.
#[cube]
pub fn dot(a: Chunk<f32>, b: Chunk<f32>, sum: f32) -> f32 {
    let mut total = sum;
    #[unroll]
    for i in 0..CHUNK {
        total = fma(a.extract(i), b.extract(i), total);
    }
    total
}

/// The sum over each run of `team` lanes, a power of two, given to all of them.
#[cube]
pub fn team_sum(value: f32, #[comptime] team: usize) -> f32 {
    let mut sum = value;
    #[unroll]
    for level in 0..comptime!(team.ilog2()) {
        sum += plane_shuffle_xor(sum, comptime!(1u32 << level));
    }
    sum
}

/// The largest value in each run of `team` lanes, a power of two, given to all of them.
#[cube]
pub fn team_max<N: Numeric>(value: N, #[comptime] team: usize) -> N {
    let mut largest = value;
    #[unroll]
    for level in 0..comptime!(team.ilog2()) {
        largest = max(largest, plane_shuffle_xor(largest, comptime!(1u32 << level)));
    }
    largest
}

/// An exclusive scan: the sum over the lanes before this one in its run, and over the whole run.
#[cube]
pub fn team_scan(value: u32, #[comptime] team: usize) -> (u32, u32) {
    let mut before = 0u32;
    let mut sum = value;
    #[unroll]
    for level in 0..comptime!(team.ilog2()) {
        let other = plane_shuffle_xor(sum, comptime!(1u32 << level));
        before += select(UNIT_POS & comptime!(1u32 << level) == 0, 0u32, other);
        sum += other;
    }
    (before, sum)
}

/// The sum of a vector's elements. CubeCL's own cannot be cut down to the four elements that SPIR-V's vectors have.
#[cube]
pub fn element_sum<N: Size>(values: Vector<f32, N>) -> f32 {
    let mut sum = values.extract(0usize);
    #[unroll]
    for i in 1..N::value() {
        sum += values.extract(i);
    }
    sum
}
