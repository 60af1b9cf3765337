//! Compiling kernels ahead. Every other model test on ROCm or CUDA runs kernels that were compiled so.

use burn::tensor::DType::F32;
use burn::tensor::Tensor;
use burn_moe_rocm::{Cache, Place, Places, compile_ahead, device_name};

use crate::support::On;

fn compiling_ahead_launches_nothing(on: &On) {
    let (mut cache, mut called) = (Cache::new([1, 1, 1, 8], F32, &on.device), false);
    // With these taps the result is the input before, since SiLU leaves large values as they are.
    let mut swap = |value: f32| {
        let (x, taps) =
            (Tensor::from_floats([[value; 8]], &on.device), Tensor::from_floats([[1.0; 8], [0.0; 8]], &on.device));
        let places = Places::new(&[Place::new(0, 1)], &on.device).unwrap();
        on.ops.causal_conv(x, taps, &mut cache, &places).unwrap()
    };
    swap(32.0);
    compile_ahead(std::slice::from_ref(&on.device), || {
        swap(64.0);
        called = true;
    });
    assert_eq!(swap(0.0).into_data().iter().collect::<Vec<f32>>(), [32.0; 8]);
    assert_eq!(called, ["rocm", "cuda"].iter().any(|kind| device_name(&on.device).starts_with(kind)));
}

tests!(compiling_ahead_launches_nothing on [cpu_native | gpu_native]);
