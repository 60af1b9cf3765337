//! GGML's blocks, read by the CPU where they lie.

use burn::tensor::Bytes;
use burn::tensor::DType::{F32, I32};
use burn_moe_rocm::{Encoding, Weight};

use crate::reference;
use crate::samples::blocks;
use crate::support::{On, Random, values};

fn mapped(encoding: Encoding, shape: [usize; 3], random: &mut Random) -> (Weight, Vec<f64>) {
    let (bytes, values) = blocks(encoding, shape, random);
    (Weight::mapped(Bytes::from_bytes_vec(bytes), encoding, shape, F32).unwrap(), values)
}

/// The experts get one, two and three inputs, since few take another way. A row is an odd number of blocks.
#[test]
fn every_block_type_gives_its_products() {
    let (on, ids, [out, depth]) = (On::cpu_native(), [2, 1, 2, 0, 1, 2], [70, 768]);
    for &encoding in Encoding::BLOCKS {
        let mut random = Random::new(50);
        let ((weight, stack), x) = (mapped(encoding, [3, out, depth], &mut random), random.floats(6 * depth, 1.0, F32));
        let of_route = |(x, &id): (&[f64], &i64)| {
            reference::linear(x, &stack[id as usize * out * depth..][..out * depth], depth, F32)
        };
        let expected: Vec<f64> = x.chunks(depth).zip(&ids).flat_map(of_route).collect();
        let largest = expected.iter().fold(0.0, |most, value| value.abs().max(most));
        for (ops, share) in [(on.ops, 1e-5), (on.ops.relaxed(), 1e-4)] {
            let found = ops.grouped_gemm(on.tensor(&x, [6, depth], F32), &weight, on.ids(&ids, [6, 1], I32)).unwrap();
            for (found, expected) in values(found).into_iter().zip(&expected) {
                assert!((found - expected).abs() < share * largest, "{encoding}, {ops:?}: {found}, not {expected}");
            }
        }
        assert!(weight.unfilled().is_some(), "{encoding} was copied");
    }
}

#[test]
fn an_input_that_is_nan_spoils_only_its_own_products() {
    let (on, mut x) = (On::cpu_native(), [0.0; 512]);
    x[300] = f64::NAN;
    for &encoding in Encoding::BLOCKS {
        let (weight, _) = mapped(encoding, [1, 3, 256], &mut Random::new(51));
        let found = values(on.ops.relaxed().linear(on.tensor(&x, [2, 256], F32), &weight).unwrap());
        assert!(found[..3] == [0.0; 3] && found[3..].iter().all(|value| value.is_nan()), "{encoding}: {found:?}");
    }
}
