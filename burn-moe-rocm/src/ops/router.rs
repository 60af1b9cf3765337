use burn::backend::Dispatch;
use burn::tensor::{DType, Int, Tensor};

use super::narrow_ids;
use crate::error::require;
use crate::extension::{Bias, MoeOps};
use crate::{Op, Ops, Result, composable};

/// How [`Ops::route`] chooses and weighs experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Router {
    pub(crate) top_k: usize,
    pub(crate) renormalize: bool,
    pub(crate) sigmoid: bool,
    pub(crate) scale: f32,
    /// The number of expert groups, and how many of them a token may choose from.
    pub(crate) groups: [usize; 2],
}

impl Router {
    /// What is added to the sum of sigmoid scores before they are divided by it, since all may be zero.
    pub(crate) const SIGMOID_FLOOR: f32 = 1e-20;

    /// The `k` most probable experts, weighted by their probabilities.
    pub fn top(k: usize) -> Self {
        Self { top_k: k, renormalize: false, sigmoid: false, scale: 1.0, groups: [1, 1] }
    }

    /// The number of experts that each token is routed to.
    pub fn top_k(&self) -> usize {
        self.top_k
    }

    /// The same router, choosing `k` experts.
    #[must_use]
    pub fn with_top_k(self, k: usize) -> Self {
        Self { top_k: k, ..self }
    }

    /// Scores each expert by the sigmoid of its logit, as DeepSeek-V3 does, and not by a softmax over all. A
    /// [group](Self::grouped) then ranks by the sum of its best two, and the router can take a
    /// [selection bias](Ops::biased_route).
    #[must_use]
    pub fn sigmoid(self) -> Self {
        Self { sigmoid: true, ..self }
    }

    /// The number of [groups](Self::grouped) of experts.
    pub fn groups(&self) -> usize {
        self.groups[0]
    }

    /// Whether it can choose among this many experts.
    ///
    /// # Errors
    ///
    /// [`Error::Argument`](crate::Error::Argument), with the reason.
    pub fn fits(&self, experts: usize) -> Result<()> {
        self.check(experts, None)
    }

    pub(crate) fn floor(&self) -> f32 {
        if self.sigmoid { Self::SIGMOID_FLOOR } else { 0.0 }
    }

    /// Whether to divide the chosen probabilities by their sum.
    #[must_use]
    pub fn renormalized(self, renormalize: bool) -> Self {
        Self { renormalize, ..self }
    }

    /// Cuts the experts into `groups` equal runs, ranks those by their most probable expert, and chooses
    /// only among the best `kept` of them.
    #[must_use]
    pub fn grouped(self, groups: usize, kept: usize) -> Self {
        Self { groups: [groups, kept], ..self }
    }

    /// Multiplies the weights by `scale`, after any renormalising.
    #[must_use]
    pub fn scaled(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Checks the router, and any selection bias, against the number of experts.
    pub(crate) fn check(&self, experts: usize, bias: Option<&Tensor<1>>) -> Result<()> {
        let op = Op::Router(experts);
        if let Some([biases]) = bias.map(Tensor::dims) {
            require!(op, self.sigmoid, "only a sigmoid router takes a selection bias");
            require!(op, biases == experts, "there are {experts} experts, but {biases} biases");
        }
        let top_k = self.top_k;
        let [groups, kept] = self.groups;
        let divides = (1..=groups).contains(&kept) && experts.is_multiple_of(groups);
        require!(op, divides, "cannot keep {kept} of {groups} equal groups of {experts} experts");
        let candidates = experts / groups * kept;
        require!(op, (1..=candidates).contains(&top_k), "cannot choose {top_k} of {candidates} experts");
        Ok(())
    }
}

/// The experts that each token goes to, and their weights. Both are `[tokens, top_k]`.
#[derive(Clone, Debug)]
pub struct Routes {
    pub(crate) ids: Tensor<2, Int>,
    pub(crate) weights: Tensor<2>,
    pub(crate) on_input: bool,
}

impl Routes {
    /// Routes from the caller's own router. An id that names no expert contributes zero, and a
    /// repeated id counts twice.
    pub fn new(ids: Tensor<2, Int>, weights: Tensor<2>) -> Self {
        Self { ids: narrow_ids(ids), weights: weights.cast(DType::F32), on_input: false }
    }

    /// The expert ids, I32 `[tokens, top_k]`.
    pub fn ids(&self) -> Tensor<2, Int> {
        self.ids.clone()
    }

    /// The route weights, F32 `[tokens, top_k]`.
    pub fn weights(&self) -> Tensor<2> {
        self.weights.clone()
    }

    /// Makes each weight scale its expert's input instead of its output.
    #[must_use]
    pub fn weighted_on_input(self) -> Self {
        Self { on_input: true, ..self }
    }

    /// Renumbers the experts for a device that holds only some of them: global id `e` becomes
    /// `map[e]`, which is negative for an expert held elsewhere. The results of all the devices then
    /// add up to the whole layer's.
    pub fn localized(self, map: Tensor<1, Int>) -> Result<Self> {
        let [experts] = map.dims();
        let shape = self.ids.dims();
        let op = Op::GroupedGemm(experts);
        require!(op, experts > 0, "the expert map is empty");
        require!(op, map.device() == self.ids.device(), "the expert map and the routes are on different devices");
        if shape.contains(&0) {
            return Ok(self);
        }
        let global = self.ids.flatten::<1>(0, 1);
        let known = global.clone().clamp(0, experts as i64 - 1);
        let local = narrow_ids(map).select(0, known.clone()).mask_fill(known.not_equal(global), -1);
        Ok(Self { ids: local.reshape(shape), ..self })
    }
}

pub(super) fn bias_operand(bias: Option<Tensor<1>>) -> Bias<Dispatch> {
    bias.map_or(Bias::Absent, |bias| Bias::Present(bias.without_autodiff().cast(DType::F32).into_dispatch()))
}

impl Ops {
    /// An F32 softmax over `logits`, `[tokens, experts]`, then its top k, most probable first.
    ///
    /// A tie goes to the lower id. A token with NaN logits gets NaN weights, but still distinct
    /// ids in range.
    pub fn route(&self, logits: Tensor<2>, router: Router) -> Result<Routes> {
        self.route_with(logits, None, router)
    }

    /// [`route`](Self::route) for a [sigmoid](Router::sigmoid) router that chooses by score plus `bias`, `[experts]`.
    /// The weights are the scores alone.
    ///
    /// # Errors
    ///
    /// [`Error::Argument`](crate::Error::Argument) for any other router, or a bias of another length.
    pub fn biased_route(&self, logits: Tensor<2>, bias: Tensor<1>, router: Router) -> Result<Routes> {
        self.route_with(logits, Some(bias), router)
    }

    pub(crate) fn route_with(&self, logits: Tensor<2>, bias: Option<Tensor<1>>, router: Router) -> Result<Routes> {
        let [tokens, experts] = logits.dims();
        let top_k = router.top_k;
        let device = logits.device();
        let op = Op::Router(experts);
        router.check(experts, bias.as_ref())?;
        let bias = bias.map(|bias| bias.cast(DType::F32));
        let devices: Vec<_> = [device.clone()].into_iter().chain(bias.iter().map(Tensor::device)).collect();
        let native = self.runs_native(op, None, logits.dtype(), &devices)?;
        let (ids, weights) = if tokens == 0 {
            (Tensor::zeros([0, top_k], (&device, DType::I32)), Tensor::zeros([0, top_k], (&device, DType::F32)))
        } else if native {
            let (ids, weights) =
                Dispatch::route(logits.clone().without_autodiff().into_dispatch(), bias_operand(bias), router);
            let ids = Tensor::<2, Int>::from_dispatch(ids);
            match logits.is_autodiff() {
                true => (ids.clone().autodiff(), composable::route_weights(logits, ids.autodiff(), router)),
                false => (ids, Tensor::from_dispatch(weights)),
            }
        } else {
            composable::route(logits, bias, router)
        };
        Ok(Routes { ids, weights, on_input: false })
    }
}
