//! Giving a native op's result a place in Burn's graph of gradients.

use std::fmt;
use std::sync::Arc;

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::CheckpointStrategy;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::tensor::FloatTensor;
use burn::backend::{
    Autodiff, Backend, BackendTensor, Dispatch, DispatchKindConversion, DispatchTensor, backend_extension,
};
use burn::tensor::Tensor;

/// From the gradient of an op's result, and which of its three inputs need one, to their gradients. None of these
/// tensors is under autodiff.
#[derive(Clone)]
pub struct Rule(Arc<Derivative>);

type Derivative = dyn Fn(Tensor<2>, [bool; 3]) -> [Option<DispatchTensor>; 3] + Send + Sync;

impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a native backward pass")
    }
}

/// Makes `result`, which was computed outside autodiff, a function of those `inputs` that are there.
pub fn track(
    result: Tensor<2>,
    inputs: [Option<DispatchTensor>; 3],
    derivative: impl Fn(Tensor<2>, [bool; 3]) -> [Option<DispatchTensor>; 3] + Send + Sync + 'static,
) -> Tensor<2> {
    let result = result.into_dispatch();
    let [a, b, c] = inputs.map(|input| input.unwrap_or_else(|| result.clone()));
    Tensor::from_dispatch(Dispatch::track(a, b, c, result, Rule(Arc::new(derivative))))
}

#[backend_extension(Autodiff, Flex, Cube: cfg(feature = "gpu"))]
trait Tracking: Backend {
    fn track(
        a: FloatTensor<Self>,
        b: FloatTensor<Self>,
        c: FloatTensor<Self>,
        result: FloatTensor<Self>,
        rule: Rule,
    ) -> FloatTensor<Self> {
        drop((a, b, c, rule));
        result
    }
}

impl Tracking for burn_flex::Flex {}
#[cfg(feature = "gpu")]
impl Tracking for burn_cubecl::Cube {}

impl<B: Backend, C: CheckpointStrategy> Tracking for Autodiff<B, C>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    fn track(
        a: FloatTensor<Self>,
        b: FloatTensor<Self>,
        c: FloatTensor<Self>,
        result: FloatTensor<Self>,
        rule: Rule,
    ) -> FloatTensor<Self> {
        match Backward::<B, 3>::prepare::<C>(rule, [a.node(), b.node(), c.node()]).compute_bound().stateful() {
            OpsKind::Tracked(prepared) => prepared.finish((), result.into_primitive()),
            OpsKind::UnTracked(prepared) => prepared.finish(result.into_primitive()),
        }
    }
}

impl<B: Backend> Backward<B, 3> for Rule
where
    DispatchTensor: DispatchKindConversion<B>,
{
    type State = ();

    fn backward(self, ops: Ops<(), 3>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let upstream = Tensor::from_primitive::<B>(gradients.consume::<B>(&ops.node));
        let found = (self.0)(upstream, ops.parents.each_ref().map(Option::is_some));
        for (parent, gradient) in ops.parents.into_iter().zip(found).filter_map(|(parent, it)| parent.zip(it)) {
            let Ok(BackendTensor::Float(gradient)) = DispatchTensor::try_into_backend(gradient) else {
                unreachable!("a gradient is a float tensor on its input's backend")
            };
            gradients.register::<B>(parent.id, gradient);
        }
    }
}
