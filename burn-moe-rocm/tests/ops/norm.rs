use burn::tensor::DType::{BF16, F16, F32};

use crate::reference::{rms_norm, round};
use crate::support::{DTYPES, On, Random};

fn rows_are_normalised_with_and_without_a_branch(on: &On) {
    // The last has squares that overflow F16.
    for (width, dtype, limit) in [(64, F32, 0.1), (257, F32, 1.0), (2560, BF16, 1.0), (520, F16, 1000.0)] {
        let mut random = Random::new(16);
        let (x, branch) = (random.floats(11 * width, limit, dtype), random.floats(11 * width, limit, dtype));
        let gain = random.floats(width, 2.0, F32);
        let norm = |x: &[f64]| x.chunks(width).flat_map(|row| rms_norm(row, &gain, 0.01, dtype)).collect::<Vec<_>>();
        let (rows, gains) = (|x| on.tensor(x, [11, width], dtype), on.tensor(&gain, [width], F32));
        on.assert_close(on.ops.rms_norm(rows(&x), gains.clone(), 0.01).unwrap(), &norm(&x), "the norm");

        let sum: Vec<f64> = x.iter().zip(&branch).map(|(x, branch)| round(x + 0.25 * branch, dtype)).collect();
        let found = on.ops.add_rms_norm(rows(&x), rows(&branch), 0.25, gains, 0.01).unwrap();
        on.assert_close(found.0, &sum, "the sum");
        on.assert_close(found.1, &norm(&sum), "the norm of the sum");
    }
}

tests!(unscheduled for rows_are_normalised_with_and_without_a_branch);

fn a_gate_multiplies_the_norm(on: &On) {
    let mut random = Random::new(53);
    for dtype in DTYPES {
        let ([x, gate], gain) =
            ([1.0, 6.0].map(|limit| random.floats(5 * 128, limit, dtype)), random.floats(128, 2.0, F32));
        let normed = x.chunks(128).flat_map(|row| rms_norm(row, &gain, 1e-3, dtype));
        let expected: Vec<f64> = normed.zip(&gate).map(|(x, gate)| x * gate / (1.0 + (-gate).exp())).collect();
        let [x, gate] = [x, gate].map(|values| on.tensor(&values, [5, 128], dtype));
        let found = on.ops.gated_rms_norm(x, gate, on.tensor(&gain, [128], F32), 1e-3).unwrap();
        on.assert_close(found, &expected, dtype.name());
    }
}

tests!(unscheduled for a_gate_multiplies_the_norm);
