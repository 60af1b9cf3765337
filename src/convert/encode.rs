//! Quantising F32 values to the bytes of GGML's types.

use burn_moe_checkpoint::Element;
use half::{bf16, f16};

use super::search::{BLOCK, Block, Codes, Grid, Groups, Nested, largest, ratio};
use crate::Encoding;

/// The values in a block, except in the K-quants and IQ4_XS, which have [`BLOCK`].
const SHORT: usize = 32;

/// The element type that a file's header gives for an encoding that [`row`] writes.
pub fn element(encoding: Encoding) -> Element {
    match encoding {
        Encoding::F32 => Element::F32,
        Encoding::F16 => Element::F16,
        Encoding::Bf16 => Element::Bf16,
        Encoding::Q4_0 => Element::Blocks("Q4_0"),
        Encoding::Q4_1 => Element::Blocks("Q4_1"),
        Encoding::Iq4Nl => Element::Blocks("IQ4_NL"),
        Encoding::Iq4Xs => Element::Blocks("IQ4_XS"),
        Encoding::Q3K => Element::Blocks("Q3_K"),
        Encoding::Q5_0 => Element::Blocks("Q5_0"),
        Encoding::Q5_1 => Element::Blocks("Q5_1"),
        Encoding::Q8_0 => Element::Blocks("Q8_0"),
        Encoding::Q4K => Element::Blocks("Q4_K"),
        Encoding::Q5K => Element::Blocks("Q5_K"),
        Encoding::Q6K => Element::Blocks("Q6_K"),
        Encoding::Mxfp4 => Element::Blocks("MXFP4"),
        _ => unreachable!("no recipe has {encoding}"),
    }
}

/// Quantises or rounds a row of whole blocks to `encoding`. The error is a value that the encoding cannot hold.
///
/// `importance` weighs each value's error, in the encodings whose scales are searched for.
pub fn row(values: &[f32], importance: Option<&[f32]>, encoding: Encoding) -> Result<Vec<u8>, f32> {
    // Blocks have F16 scales, and no code for NaN.
    let limited = !matches!(encoding, Encoding::F32 | Encoding::Bf16);
    if limited && let Some(&value) = values.iter().find(|value| value.is_nan() || value.abs() > f16::MAX.to_f32()) {
        return Err(value);
    }
    let mut out = Vec::with_capacity(2 * values.len());
    let blocks = values.chunks(BLOCK).zip((0..).step_by(BLOCK));
    let blocks =
        blocks.map(|(values, at)| Block { values, importance: importance.map(|all| &all[at..][..values.len()]) });
    match encoding {
        Encoding::F32 => out.extend(values.iter().flat_map(|value| value.to_le_bytes())),
        Encoding::F16 => out.extend(values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes())),
        Encoding::Bf16 => out.extend(values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes())),
        Encoding::Q8_0 => values.chunks(SHORT).for_each(|block| q8_0(block, &mut out)),
        Encoding::Mxfp4 => values.chunks(SHORT).for_each(|block| mxfp4(block, &mut out)),
        Encoding::Q4_0 => blocks.for_each(|block| short_blocks(block, Codes::Range(-8, 7), &mut out)),
        Encoding::Q4_1 => blocks.for_each(|block| short_blocks(block, Codes::Range(0, 15), &mut out)),
        Encoding::Q5_0 => blocks.for_each(|block| short_blocks(block, Codes::Range(-16, 15), &mut out)),
        Encoding::Q5_1 => blocks.for_each(|block| short_blocks(block, Codes::Range(0, 31), &mut out)),
        Encoding::Iq4Nl => blocks.for_each(|block| short_blocks(block, Codes::Iq4, &mut out)),
        Encoding::Iq4Xs => blocks.for_each(|block| iq4_xs(block, &mut out)),
        Encoding::Q3K => blocks.for_each(|block| q3_k(block, &mut out)),
        Encoding::Q4K => blocks.for_each(|block| k_with_minima(block, 15, &mut out)),
        Encoding::Q5K => blocks.for_each(|block| k_with_minima(block, 31, &mut out)),
        Encoding::Q6K => blocks.for_each(|block| q6_k(block, &mut out)),
        _ => unreachable!("no recipe has {encoding}"),
    }
    Ok(out)
}

/// Packs `BITS` of each code, from bit `shift` up. Codes that share a byte are `width` apart, the first lowest.
fn pack<const BITS: usize>(codes: &[u8], shift: usize, width: usize, out: &mut Vec<u8>) {
    let field = |code: u8| (code >> shift) & (u8::MAX >> (8 - BITS));
    for run in codes.chunks(8 / BITS * width) {
        out.extend((0..width).map(|at| (0..8 / BITS).map(|k| field(run[k * width + at]) << (k * BITS)).sum::<u8>()));
    }
}

/// Quantises a block to Q8_0: an F16 scale, and 32 int8 codes. With this many levels a search gains nothing.
fn q8_0(block: &[f32], out: &mut Vec<u8>) {
    let scale = largest(block.iter().copied()).abs() / 127.0;
    let inverse = ratio(1.0, scale);
    out.extend(f16::from_f32(scale).to_le_bytes());
    out.extend(block.iter().map(|value| ((value * inverse).round() as i8).cast_unsigned()));
}

/// Quantises a block to MXFP4: an E8M0 scale, and 16 bytes of FP4 (E2M1) codes.
fn mxfp4(block: &[f32], out: &mut Vec<u8>) {
    const LEVELS: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    let rounded = |exponent: u32| {
        let scale = f32::from_bits(exponent << 23);
        let mut codes = [0u8; SHORT];
        let mut error = 0.0f32;
        for (code, value) in codes.iter_mut().zip(block) {
            let size = value.abs() / scale;
            let level = (1..LEVELS.len()).filter(|&upper| size > (LEVELS[upper - 1] + LEVELS[upper]) / 2.0).count();
            error += ((size - LEVELS[level]) * scale).powi(2);
            *code = level as u8 + if *value < 0.0 { 8 } else { 0 };
        }
        (error, exponent as u8, codes)
    };
    // The first puts the largest value between 4 and 8, where it may be cut to 6. The second cuts nothing.
    let exponent = (largest(block.iter().copied()).abs().to_bits() >> 23).max(3) - 2;
    let (fine, coarse) = (rounded(exponent), rounded(exponent + 1));
    let (_, exponent, codes) = if coarse.0 < fine.0 { coarse } else { fine };
    out.push(exponent);
    pack::<4>(&codes, 0, 16, out);
}

/// Quantises up to 8 blocks to Q4_0, Q4_1, Q5_0, Q5_1 or IQ4_NL. Each is an F16 scale, an F16 minimum if the codes start
/// at 0, 4 bytes of fifth bits if they have those, and 16 of low bits.
fn short_blocks(blocks: Block, range: Codes, out: &mut Vec<u8>) {
    let groups = Groups::<8, SHORT>::new(blocks, range);
    let stored = groups.search().map(|grid| [grid.scale, grid.offset].map(f16::from_f32));
    let codes = groups.codes(&stored.map(|[scale, offset]| Grid { scale: scale.to_f32(), offset: offset.to_f32() }));
    for (codes, [scale, offset]) in codes[..blocks.values.len()].chunks(SHORT).zip(stored) {
        out.extend(scale.to_le_bytes());
        if matches!(range, Codes::Range(0, _)) {
            out.extend(offset.to_le_bytes());
        }
        if matches!(range, Codes::Range(lowest, highest) if highest - lowest > 15) {
            pack::<1>(codes, 4, 1, out);
        }
        pack::<4>(codes, 0, 16, out);
    }
}

/// Quantises a super-block to IQ4_XS: an F16 factor, 2 bytes of the scales' high bits, 4 of their low bits, and 128 of codes.
fn iq4_xs(block: Block, out: &mut Vec<u8>) {
    let groups = Groups::<8, 32>::new(block, Codes::Iq4);
    let Nested { factors, multiples, grids } = groups.search_nested([-32, 31]);
    let scales = multiples.map(|[scale, _]| (scale + 32).cast_unsigned());
    out.extend(factors[0].to_le_bytes());
    pack::<2>(&scales, 4, 1, out);
    pack::<4>(&scales, 0, 1, out);
    pack::<4>(&groups.codes(&grids), 0, 16, out);
}

/// Quantises a super-block to Q3_K: 32 bytes of high bits, 64 of low bits, 12 of 6-bit scales and an F16 factor.
fn q3_k(block: Block, out: &mut Vec<u8>) {
    let groups = Groups::<16, 16>::new(block, Codes::Range(-4, 3));
    let Nested { factors, multiples, grids } = groups.search_nested([-32, 31]);
    let (codes, scales) = (groups.codes(&grids), multiples.map(|[scale, _]| (scale + 32).cast_unsigned()));
    pack::<1>(&codes, 2, 32, out);
    pack::<2>(&codes, 0, 32, out);
    pack::<4>(&scales, 0, 8, out);
    pack::<2>(&scales, 4, 4, out);
    out.extend(factors[0].to_le_bytes());
}

/// Quantises a super-block to Q4_K or Q5_K: two F16 factors (`d` and `dmin`), 12 bytes of 6-bit scales and minima, in
/// Q5_K 32 bytes of high bits, and 128 of low bits.
fn k_with_minima(block: Block, highest: i8, out: &mut Vec<u8>) {
    let groups = Groups::<8, 32>::new(block, Codes::Range(0, highest));
    let Nested { factors, multiples, grids } = groups.search_nested([0, 63]);
    out.extend(factors.into_iter().flat_map(f16::to_le_bytes));
    // The first four pairs have a byte for each number. The last four lie in nibbles, and in those bytes' top bits.
    let multiples = multiples.map(|pair| pair.map(i8::cast_unsigned));
    let (first, last) = multiples.split_at(4);
    for which in [0, 1] {
        out.extend(first.iter().zip(last).map(|(first, last)| first[which] | ((last[which] >> 4) << 6)));
    }
    out.extend(last.iter().map(|&[scale, minimum]| (scale & 15) | (minimum << 4)));
    let codes = groups.codes(&grids);
    if highest > 15 {
        pack::<1>(&codes, 4, 32, out);
    }
    pack::<4>(&codes, 0, 32, out);
}

/// Quantises a super-block to Q6_K: 128 bytes of low bits, 64 of high bits, 16 int8 scales and an F16 factor (`d`).
fn q6_k(block: Block, out: &mut Vec<u8>) {
    let groups = Groups::<16, 16>::new(block, Codes::Range(-32, 31));
    let Nested { factors, multiples, grids } = groups.search_nested([-128, 127]);
    let codes = groups.codes(&grids);
    pack::<4>(&codes, 0, 64, out);
    pack::<2>(&codes, 4, 32, out);
    out.extend(multiples.map(|[scale, _]| scale.cast_unsigned()));
    out.extend(factors[0].to_le_bytes());
}

#[cfg(test)]
mod tests {
    use burn_moe_rocm::Packed;

    use super::*;

    /// Each type, and the most error that it may leave as a share of a uniform signal's power.
    const BOUNDS: [(Encoding, f32); 12] = [
        (Encoding::Q3K, 2.5e-2),
        (Encoding::Q4_0, 5e-3),
        (Encoding::Q4_1, 5e-3),
        (Encoding::Iq4Nl, 7e-3),
        (Encoding::Iq4Xs, 7e-3),
        (Encoding::Mxfp4, 2e-2),
        (Encoding::Q4K, 5e-3),
        (Encoding::Q5K, 1.2e-3),
        (Encoding::Q5_0, 1.2e-3),
        (Encoding::Q5_1, 1.2e-3),
        (Encoding::Q6K, 3e-4),
        (Encoding::Q8_0, 2e-5),
    ];

    fn through(values: &[f32], importance: Option<&[f32]>, encoding: Encoding) -> Vec<f32> {
        let bytes = row(values, importance, encoding).unwrap();
        Packed::from_blocks(encoding, [1, 1, values.len()], |_| &bytes).unwrap().expand().iter::<f32>().collect()
    }

    /// Values that are spread evenly, with sizes that differ from group to group.
    fn signal() -> Vec<f32> {
        (0..2048u32).map(|at| ((at * 7919 % 1009) as f32 / 504.0 - 1.0) * (3 + at / 32 % 5) as f32).collect()
    }

    #[test]
    fn important_values_lose_less() {
        let values = signal();
        let importance: Vec<f32> = (0..values.len()).map(|at| if at % 11 == 0 { 100.0 } else { 1.0 }).collect();
        for (encoding, _) in BOUNDS.into_iter().filter(|it| !matches!(it.0, Encoding::Q8_0 | Encoding::Mxfp4)) {
            let [plain, weighed] = [None, Some(&importance[..])].map(|importance| -> f32 {
                through(&values, importance, encoding)
                    .iter()
                    .zip(&values)
                    .step_by(11)
                    .map(|(a, b)| (a - b).powi(2))
                    .sum()
            });
            assert!(weighed < 0.6 * plain, "{encoding}: {weighed} against {plain}");
        }
    }

    #[test]
    fn the_decoders_read_back_what_was_encoded() {
        let values = signal();
        let power: f32 = values.iter().map(|value| value * value).sum();
        for (encoding, bound) in BOUNDS {
            let error: f32 = through(&values, None, encoding).iter().zip(&values).map(|(a, b)| (a - b).powi(2)).sum();
            assert!(error < bound * power, "{encoding}: {}", error / power);
        }
    }

    #[test]
    fn constant_blocks_survive_and_values_out_of_range_are_refused() {
        for (encoding, _) in BOUNDS {
            for value in [0.0, 1.0, -1.0, 1e-30] {
                let found = through(&[value; BLOCK], None, encoding);
                assert!(found.iter().all(|found| (found - value).abs() < 1e-2), "{encoding}, {value}: {}", found[0]);
            }
            assert!(row(&[f32::NAN; BLOCK], None, encoding).is_err());
        }
        assert_eq!(row(&[1.0, 70_000.0], None, Encoding::F16), Err(70_000.0));
    }
}
