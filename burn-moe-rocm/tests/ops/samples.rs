//! Packed weights with their exact values. Those of GGML's blocks come from the `gguf` Python package.

use burn::tensor::DType::{BF16, F16, F32};
use burn_moe_rocm::{Encoding, Integers, Packed};
use safetensors::SafeTensors;

use crate::reference::round;
use crate::support::Random;

const BLOCKS: &[u8] = include_bytes!("../data/blocks.safetensors");

/// Bits, group, dtype of the scales, zeros, shuffled.
const INTEGERS: [(usize, usize, burn::tensor::DType, bool, bool); 5] = [
    (4, 128, F16, false, false),
    (4, 32, BF16, true, false),
    (8, 96, F32, false, false),
    (8, 128, F16, true, false),
    (4, 64, F16, true, true),
];

/// Every block type, then integers, then FP8.
pub fn encodings() -> Vec<Encoding> {
    let format = |(bits, group, scales, zeros, shuffled)| {
        Integers::new(bits, group, scales).with_zeros(zeros).shuffled(shuffled)
    };
    Encoding::BLOCKS
        .iter()
        .copied()
        .chain(INTEGERS.map(format).map(Encoding::Integers))
        .chain([Encoding::Fp8 { group: 128 }])
        .collect()
}

/// Gate, up and down of some layers that between them have every encoding. An interpreted device has time
/// for each encoding in one place, and any other device gets each in all three.
pub fn layers() -> Vec<[Encoding; 3]> {
    let (all, step) = (encodings(), if std::env::var_os("AMD_INTERPRETER_TARGET").is_some() { 3 } else { 1 });
    (0..all.len()).step_by(step).map(|first| [0, 1, 2].map(|next| all[(first + next) % all.len()])).collect()
}

/// A random weight, and its values.
pub fn sample(encoding: Encoding, shape: [usize; 3], random: &mut Random) -> (Packed, Vec<f64>) {
    if let Encoding::Integers(format) = encoding {
        return integers(format, shape, random);
    } else if let Encoding::Fp8 { group } = encoding {
        return fp8(group, shape, random);
    }
    let (bytes, expected) = blocks(encoding, shape, random);
    let row = bytes.len() / shape[0] / shape[1];
    (Packed::from_blocks(encoding, shape, |index| &bytes[index * row..][..row]).unwrap(), expected)
}

/// Random blocks as GGML stores them, and their values.
pub fn blocks(encoding: Encoding, [experts, out, depth]: [usize; 3], random: &mut Random) -> (Vec<u8>, Vec<f64>) {
    let file = SafeTensors::deserialize(BLOCKS).unwrap();
    let [blocks, values] = ["", ".expected"].map(|suffix| file.tensor(&format!("{encoding}{suffix}")).unwrap());
    let &[count, size] = blocks.shape() else { panic!("blocks are a matrix") };
    let (length, values) = (values.shape()[0] / count, values.data().as_chunks().0);

    let (mut bytes, mut expected) = (Vec::new(), Vec::new());
    for block in random.below(experts * out * depth / length, count) {
        bytes.extend_from_slice(&blocks.data()[block as usize * size..][..size]);
        expected
            .extend(values[block as usize * length..][..length].iter().map(|&it| f64::from(f32::from_le_bytes(it))));
    }
    (bytes, expected)
}

fn fp8(group: usize, shape @ [experts, out, depth]: [usize; 3], random: &mut Random) -> (Packed, Vec<f64>) {
    let groups = depth.div_ceil(group);
    // Every code but NaN's two.
    let codes: Vec<u8> =
        random.below(experts * out * depth, 254).iter().map(|code| (code / 2 + code % 2 * 128) as u8).collect();
    let scales = random.floats(experts * out * groups, 0.01, F32);
    let value = |at: usize| {
        let [exponent, mantissa] = [codes[at] >> 3 & 15, codes[at] & 7].map(f64::from);
        let size = if exponent == 0.0 { mantissa / 512.0 } else { (1.0 + mantissa / 8.0) * (exponent - 7.0).exp2() };
        round(if codes[at] < 128 { size } else { -size } * scales[at / depth * groups + at % depth / group], F32)
    };
    let packed = Packed::from_fp8(group, shape, |row, own_codes, own_scales| {
        own_codes.copy_from_slice(&codes[row * depth..][..depth]);
        own_scales.iter_mut().zip(&scales[row * groups..]).for_each(|(to, &from)| *to = from as f32);
    });
    (packed.unwrap(), (0..codes.len()).map(value).collect())
}

fn integers(format: Integers, shape @ [experts, out, depth]: [usize; 3], random: &mut Random) -> (Packed, Vec<f64>) {
    let index = encodings().iter().position(|&it| it == Encoding::Integers(format)).unwrap() - Encoding::BLOCKS.len();
    let (bits, group, dtype, has_zeros, shuffled) = INTEGERS[index];
    let (rows, groups) = (experts * out, depth.div_ceil(group));
    let (codes, scales) =
        (random.below(rows * depth, 1 << bits), random.floats(rows * groups, 4.0 / f64::from(1 << bits), dtype));
    let zeros = if has_zeros { random.below(rows * groups, 1 << bits) } else { vec![1 << (bits - 1); rows * groups] };
    let table: Vec<u16> =
        random.below(if shuffled { experts * depth } else { 0 }, groups).iter().map(|&it| it as u16).collect();

    let value = |at: usize| {
        let (row, column) = (at / depth, at % depth);
        let own = row * groups + table.get(row / out * depth + column).map_or(column / group, |&it| it.into());
        round((codes[at] - zeros[own]) as f64 * scales[own], F32)
    };
    let packed = Packed::from_integers(format, shape, &table, |row, target| {
        target.codes.iter_mut().zip(&codes[row * depth..]).for_each(|(to, &from)| *to = from as u8);
        target.scales.iter_mut().zip(&scales[row * groups..]).for_each(|(to, &from)| *to = from as f32);
        target.zeros.iter_mut().zip(&zeros[row * groups..]).for_each(|(to, &from)| *to = from as u8);
    });
    (packed.unwrap(), (0..rows * depth).map(value).collect())
}
