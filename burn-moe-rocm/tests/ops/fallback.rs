//! The policy, and bad arguments.

use burn::tensor::DType::{self, BF16, F16, F32, F64};
use burn::tensor::Device;
use burn_moe_rocm::{Experts, Implementation, Layout, Op, Ops, Policy, Router};

use crate::reference;
use crate::support::{On, Random, values};

#[test]
fn a_missing_kernel_is_named_under_native_and_replaced_under_auto() {
    let on = On::cpu_native();
    let (x, weight) = (on.tensor(&[1.0, 2.0], [1, 2], F64), on.dense(&[3.0, 4.0], [1, 2], Layout::OutIn, [F16, F64]));
    let error = on.ops.linear(x.clone(), &weight).unwrap_err().to_string();
    assert!(error.starts_with("no native kernel for linear with F16 weights and f64 activations on cpu"), "{error}");
    assert_eq!(values(Ops::default().linear(x, &weight).unwrap()), [11.0]);

    let chosen = |policy, device| Ops::new(policy).implementation(Op::Linear, None, F32, &device);
    assert_eq!(chosen(Policy::Auto, Device::flex()).unwrap(), Implementation::Cpu);
    assert_eq!(chosen(Policy::Composable, Device::flex()).unwrap(), Implementation::Composable);
    assert_eq!(chosen(Policy::Native, Device::flex().autodiff()).unwrap(), Implementation::Cpu);
    let norm = Ops::new(Policy::Native).implementation(Op::RmsNorm, None, F32, &Device::flex().autodiff());
    assert!(norm.unwrap_err().to_string().contains("gradients"));
}

fn weights_used_natively_are_still_right_for_the_fallback(on: &On) {
    let mut random = Random::new(19);
    let (x, stored) = (random.floats(3 * 72, 1.0, BF16), random.floats(40 * 72, 1.0, F16));
    let (input, weight) = (on.tensor(&x, [3, 72], BF16), on.dense(&stored, [40, 72], Layout::OutIn, [F16, BF16]));
    for ops in [Ops::new(Policy::Native), on.ops] {
        on.assert_close(
            ops.linear(input.clone(), &weight).unwrap(),
            &reference::linear(&x, &stored, 72, BF16),
            "shared",
        );
    }
}

tests!([cpu_composable | gpu_composable] for weights_used_natively_are_still_right_for_the_fallback);

#[test]
fn bad_arguments_are_named() {
    let on = On::cpu_native();
    let (x, routes) = (on.tensor(&[0.0; 16], [2, 8], F32), on.routes(&[0, 1], &[1.0; 2], 1));
    let stack = |shape: [usize; 3], dtype| on.stack(&vec![0.0; shape.iter().product()], shape, [F16, dtype]);
    let fused = |gate_up, down| Experts::fused(stack(gate_up, F32), stack(down, F32));
    let errors = [
        (on.ops.linear(x.clone(), &stack([1, 4, 6], F32)).err(), "the input is 8 wide, but the weight takes 6"),
        (
            on.ops.linear(x.clone(), &stack([1, 4, 8], BF16)).err(),
            "the input is f32, but the weight's value dtype is bf16",
        ),
        (on.ops.linear(x.clone(), &stack([2, 4, 8], F32)).err(), "a stack of 2 matrices"),
        (on.ops.linear(x.clone(), &stack([1, 4, 8], DType::I32)).err(), "not a float"),
        (on.ops.route(x.clone(), Router::top(9)).err(), "cannot choose 9 of 8 experts"),
        (on.ops.experts(x.clone(), &fused([2, 5, 8], [2, 8, 2]), &routes).err(), "odd number of rows, 5"),
        (on.ops.experts(x.clone(), &fused([2, 4, 8], [3, 8, 2]), &routes).err(), "but down is [3, 8, 2]"),
        (on.ops.experts(x.clone().narrow(0, 0, 1), &fused([2, 4, 8], [2, 8, 2]), &routes).err(), "routes for 2"),
        (on.ops.rms_norm(x, on.tensor(&[1.0], [1], F32), 0.0).err(), "the gain has 1 values"),
    ];
    for (error, expected) in errors {
        let error = error.unwrap_or_else(|| panic!("no error for: {expected}")).to_string();
        assert!(error.contains(expected), "{error}");
    }
}
