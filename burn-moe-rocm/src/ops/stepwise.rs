//! Products one at a time, for what the fused ops cannot do: track gradients, and add LoRA adapters.
//!
//! A layer of experts is two [`Step`]s here, so its backward pass keeps only the input, the routes and the
//! pre-activation between them.

use burn::backend::{Dispatch, DispatchTensor};
use burn::tensor::{DType, Int, Tensor};

use crate::extension::MoeOps;
use crate::{Ops, Routes, Weight, autodiff, composable};

/// A product with one weight, and what comes before and after it. Its input has a row for each token or for each route.
#[derive(Clone)]
pub struct Step {
    ops: Ops,
    is_native: bool,
    /// `[tokens, top_k]`, unless the layer is dense.
    ids: Option<Tensor<2, Int>>,
    /// Whether each row of the input is a gate and an up, whose SwiGLU is multiplied.
    activates: bool,
    /// If there are any, the result has a row for each token: the weighted sum of its routes.
    route_weights: Option<Tensor<2>>,
}

/// Whether a product needs steps.
pub fn is_needed<'a>(x: &Tensor<2>, weights: impl IntoIterator<Item = &'a Weight>) -> bool {
    x.is_autodiff() || weights.into_iter().any(|weight| weight.device().is_autodiff() || !weight.loras().is_empty())
}

impl Step {
    pub fn new(ops: Ops, is_native: bool, ids: Option<Tensor<2, Int>>) -> Self {
        Self { ops, is_native, ids, activates: false, route_weights: None }
    }

    /// The product with `weight` and its adapters.
    pub fn run(&self, x: Tensor<2>, weight: &Weight) -> Tensor<2> {
        weight.loras().iter().fold(self.multiply(x.clone(), weight), |sum, lora| {
            let [a, b] = lora.weights(weight.dtype());
            let low = Self { route_weights: None, ..self.clone() }.multiply(x.clone(), &a);
            let scaled = (composable::widen(low) * lora.scale()).cast(weight.dtype());
            let change = Self { activates: false, ..self.clone() }.multiply(scaled, &b);
            match lora.rows() {
                rows if rows.len() == sum.dims()[1] => sum + change,
                rows => {
                    let changed = sum.clone().narrow(1, rows.start, rows.len()) + change;
                    sum.slice_assign([0..changed.dims()[0], rows], changed)
                }
            }
        })
    }

    /// Each route's gate and then its up, from one fused stack or from two.
    fn pre_activation(&self, x: Tensor<2>, stacks: &[&Weight]) -> Tensor<2> {
        match stacks {
            [fused] => self.run(x, fused),
            _ => Tensor::cat(stacks.iter().map(|stack| self.run(x.clone(), stack)).collect(), 1),
        }
    }

    /// A SwiGLU block, whose last stack is `down`. Without `routes` it is dense.
    pub fn block(&self, x: Tensor<2>, stacks: &[&Weight], routes: Option<&Routes>) -> Tensor<2> {
        let (down, gate_up) = stacks.split_last().expect("a block has stacks");
        let mut pre_activation = self.pre_activation(x, gate_up);
        let mut route_weights = routes.map(Routes::weights);
        if let Some(weights) = route_weights.as_mut().filter(|_| routes.is_some_and(|routes| routes.on_input)) {
            let weights = std::mem::replace(weights, weights.ones_like());
            pre_activation = composable::weighted(pre_activation, weights).cast(down.dtype());
        }
        Self { activates: true, route_weights, ..self.clone() }.run(pre_activation, down)
    }

    fn multiply(&self, x: Tensor<2>, weight: &Weight) -> Tensor<2> {
        if !self.is_native {
            let x = if self.activates { composable::swiglu(x) } else { x };
            let Some(ids) = self.ids.clone() else { return composable::linear(x, weight.whole()) };
            let top_k = ids.dims()[1];
            let rows = composable::grouped(x, weight.whole(), ids, self.route_weights.clone());
            return if self.route_weights.is_some() { composable::combine(rows, top_k) } else { rows };
        }
        let (values, route_weights) = (weight.floats(), self.route_weights.clone());
        let step = Self {
            ids: self.ids.clone().map(Tensor::without_autodiff),
            route_weights: route_weights.clone().map(Tensor::without_autodiff),
            ..*self
        };
        let (input, weight) = (x.clone().without_autodiff(), weight.untracked());
        let result = step.forward(input.clone(), &weight);
        let inputs = [Some(x.into_dispatch()), route_weights.map(Tensor::into_dispatch), values];
        autodiff::track(result, inputs, move |upstream, wanted| step.backward(input.clone(), &weight, upstream, wanted))
    }

    fn forward(&self, x: Tensor<2>, weight: &Weight) -> Tensor<2> {
        let (operand, out, ops) = (weight.whole().operand(), weight.dims()[1], self.ops);
        let x = if self.activates { Dispatch::swiglu(x.into_dispatch()) } else { x.into_dispatch() };
        let Some(ids) = self.ids.clone().map(Tensor::into_dispatch) else {
            return Tensor::from_dispatch(Dispatch::linear(x, operand, out, ops));
        };
        match self.route_weights.clone().map(Tensor::into_dispatch) {
            Some(weights) => Tensor::from_dispatch(Dispatch::combined_gemm(x, operand, ids, weights, out, ops)),
            None => Tensor::<3>::from_dispatch(Dispatch::grouped_gemm(x, operand, ids, out, ops)).flatten(0, 1),
        }
    }

    /// The gradients of the input, the route weights and the weight, of which some are `wanted`.
    fn backward(
        &self,
        x: Tensor<2>,
        weight: &Weight,
        upstream: Tensor<2>,
        wanted: [bool; 3],
    ) -> [Option<DispatchTensor>; 3] {
        let ([rows, _], [experts, _, depth], device) = (x.dims(), weight.dims(), x.device());
        let ids = self.ids.clone().unwrap_or_else(|| Tensor::zeros([rows, 1], (&device, DType::I32))).into_dispatch();
        let upstream = upstream.into_dispatch();
        let of_product =
            || Dispatch::input_gradient(upstream.clone(), weight.whole().operand(), ids.clone(), [rows, depth]);

        // `multiplied` is the weight's input, times any route weights.
        let (of_x, multiplied, of_routes) = match (self.activates, self.route_weights.clone()) {
            (false, None) => (wanted[0].then(of_product), x.into_dispatch(), None),
            (true, weights) => {
                let weights = weights.unwrap_or_else(|| Tensor::ones([rows, 1], (&device, DType::F32)));
                let (of_x, multiplied, of_routes) =
                    Dispatch::swiglu_backward(x.into_dispatch(), of_product(), weights.into_dispatch());
                (Some(of_x), multiplied, Some(of_routes))
            }
            (false, Some(weights)) => {
                let (dtype, of_product) = (x.dtype(), Tensor::<2>::from_dispatch(of_product()));
                let of_routes = (composable::widen(of_product.clone()) * composable::widen(x.clone())).sum_dim(1);
                let [of_x, multiplied] =
                    [of_product, x].map(|it| composable::weighted(it, weights.clone()).cast(dtype).into_dispatch());
                (Some(of_x), multiplied, Some(of_routes.reshape(weights.dims()).into_dispatch()))
            }
        };
        let of_weight = wanted[2].then(|| {
            weight.gradient(|stored, is_transposed| {
                let [left, right] = if is_transposed { [multiplied, upstream] } else { [upstream, multiplied] };
                Tensor::from_dispatch(Dispatch::weight_gradient(left, right, ids, experts, stored))
            })
        });
        [of_x, of_routes, of_weight.flatten()]
    }
}
