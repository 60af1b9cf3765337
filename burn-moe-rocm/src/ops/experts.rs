use burn::backend::Dispatch;
use burn::module::Module;
use burn::tensor::{Device, Int, Tensor};

use super::stepwise::{self, Step};
use super::{is_empty, narrow_ids, zeros_like};
use crate::error::require;
use crate::extension::{Block, MoeOps, Routed};
use crate::policy::warn_once;
use crate::store::{CachedBlock, Tenant};
use crate::weight::Part;
use crate::{Counted, Encoding, ExpertCache, Op, Ops, Result, Routes, Weight, composable};

/// The weights of a layer of SwiGLU experts. A dense block is the case of one expert.
#[derive(Module, Debug)]
pub struct Experts {
    /// The gate's rows, followed by up's when there is no `up`.
    gate: Weight,
    up: Counted<Option<Weight>>,
    down: Weight,
    /// The cache that serves these experts, and their layer in it.
    #[module(skip)]
    seat: Option<(ExpertCache, usize)>,
}

impl Experts {
    /// Experts from separate `gate` and `up`, `[experts, width, in]`, and `down`, `[experts, out, width]`.
    pub fn new(gate: Weight, up: Weight, down: Weight) -> Self {
        Self { gate, up: Counted(Some(up)), down, seat: None }
    }

    /// Experts from a fused `gate_up`, `[experts, 2·width, in]` with the gate's rows first, and `down`,
    /// `[experts, out, width]`.
    pub fn fused(gate_up: Weight, down: Weight) -> Self {
        Self { gate: gate_up, up: Counted(None), down, seat: None }
    }

    /// The device that holds the experts' weights.
    pub fn device(&self) -> Device {
        self.down.device()
    }

    /// A copy on another device. Unlike `to_device`, it leaves [mapped](Weight::mapped) weights as they are.
    #[must_use]
    pub fn copied_to(&self, device: &Device) -> Self {
        let copy = |weight: &Weight| weight.copied_to(device);
        Self { gate: copy(&self.gate), up: Counted(self.up.0.as_ref().map(copy)), down: copy(&self.down), seat: None }
    }

    /// Gate, up and down, or the fused gate and up and then down.
    pub fn stacks(&self) -> Vec<&Weight> {
        [&self.gate].into_iter().chain(&self.up.0).chain([&self.down]).collect()
    }

    /// The [`stacks`](Self::stacks), to change them.
    pub fn stacks_mut(&mut self) -> Vec<&mut Weight> {
        [&mut self.gate].into_iter().chain(&mut self.up.0).chain([&mut self.down]).collect()
    }

    /// The encoding and shape of each stack, as [`SlotPlan::new`](crate::SlotPlan::new) takes them.
    ///
    /// # Errors
    ///
    /// Those of [`Weight::encoding`].
    pub fn forms(&self) -> Result<Vec<(Encoding, [usize; 3])>> {
        self.stacks().into_iter().map(|stack| Ok((stack.encoding()?, stack.dims()))).collect()
    }

    /// Makes experts on the host the layer of that index in `cache`. Their values move to pinned memory when they are
    /// first used. [`Ops::experts`] and [`Ops::sparse_block`] then take inputs on the cache's GPU.
    #[must_use]
    pub fn cached(self, cache: &ExpertCache, layer: usize) -> Self {
        let pin = |weight: Weight| weight.pinned_for(cache);
        Self {
            gate: pin(self.gate),
            up: Counted(self.up.0.map(pin)),
            down: pin(self.down),
            seat: Some((cache.clone(), layer)),
        }
    }

    /// Whether ops can run these experts on inputs that are on `device`: they are there, or a cache there serves them.
    pub fn run_on(&self, device: &Device) -> bool {
        self.device() == *device || self.tenant(device).is_some()
    }

    fn tenant(&self, device: &Device) -> Option<(&ExpertCache, Tenant)> {
        let serves = |(cache, _): &&(ExpertCache, usize)| cache.device() == device && self.device() != *device;
        let (cache, layer) = self.seat.as_ref().filter(serves)?;
        let stacks = self.stacks();
        let is_adapted = stacks.iter().any(|stack| !stack.loras().is_empty());
        let tenant = if is_adapted { None } else { cache.tenant(*layer, &stacks) };
        if tenant.is_none() {
            let changed = "they have changed since their cache was planned".into();
            let reason = cache.failure().map_or(changed, ToString::to_string);
            warn_once(format!("some experts cannot go through their cache on the GPU: {reason}"));
        }
        Some((cache, tenant?))
    }

    /// How the cache on `device` runs these experts, if there is one that does.
    pub(crate) fn through_cache(&self, parts: &[Part; 3], device: &Device) -> Option<CachedBlock> {
        let (cache, tenant) = self.tenant(device)?;
        let up = usize::from(self.up.0.is_some());
        let parts = [(0, parts[0].rows), (up, parts[1].rows), (up + 1, parts[2].rows)];
        Some(CachedBlock { cache: cache.clone(), tenant, parts })
    }

    /// The number of experts.
    pub fn count(&self) -> usize {
        self.down.dims()[0]
    }

    /// Gate, up and down, checked against each other.
    pub(crate) fn parts(&self, op: Op) -> Result<[Part<'_>; 3]> {
        let (gate, up) = match &self.up.0 {
            Some(up) => (self.gate.whole(), up.whole()),
            None => {
                let rows = self.gate.dims()[1];
                require!(op, rows.is_multiple_of(2), "fused gate and up have an odd number of rows, {rows}");
                (self.gate.part(0, rows / 2), self.gate.part(rows / 2, rows / 2))
            }
        };
        let parts = [gate, up, self.down.whole()];
        let [gate, up, down] = parts.map(|part| part.dims());
        require!(op, gate == up, "gate is {gate:?}, but up is {up:?}");
        require!(op, (gate[0], gate[1]) == (down[0], down[2]), "gate is {gate:?}, but down is {down:?}");
        Ok(parts)
    }
}

pub(super) fn block([gate, up, down]: [Part; 3]) -> Block<Dispatch> {
    Block { gate: gate.operand(), up: up.operand(), down: down.operand() }
}

/// Calls `op` with the operand of some routed experts, on the stream of their cache if they have one.
pub(super) fn with_routed<T>(
    parts: [Part; 3],
    cached: Option<CachedBlock>,
    op: impl FnOnce(Routed<Dispatch>) -> T,
) -> T {
    match cached {
        Some(cached) => cached.cache.clone().on_stream(|| op(Routed::Cached(cached))),
        None => op(Routed::Resident(block(parts))),
    }
}

/// Checks that `ids` has a row for each token, and few enough routes to number them in 32 bits.
fn check_ids(op: Op, x: &Tensor<2>, ids: &Tensor<2, Int>) -> Result<()> {
    let tokens = x.dims()[0];
    let [routed, top_k] = ids.dims();
    require!(op, tokens == routed, "there are {tokens} tokens, but routes for {routed}");
    require!(
        op,
        tokens * top_k <= i32::MAX as usize,
        "{tokens} tokens with {top_k} experts each are too many for one call"
    );
    Ok(())
}

impl Ops {
    /// Multiplies each token by each of its experts: `out[t, k] = r(x[t]·W[ids[t, k]]ᵀ)`.
    ///
    /// `x` is `[tokens, in]`, `ids` is `[tokens, top_k]` and the result is `[tokens, top_k, out]`.
    /// An id that names no expert gives zeros and reads nothing.
    pub fn grouped_gemm(&self, x: Tensor<2>, weight: &Weight, ids: Tensor<2, Int>) -> Result<Tensor<3>> {
        let ([tokens, top_k], part) = (ids.dims(), weight.whole());
        let [experts, out, _] = part.dims();
        let op = Op::GroupedGemm(experts);
        check_ids(op, &x, &ids)?;
        let native = self.multiplies_natively(op, &x, &[part], &[ids.device()])?;
        Ok(if top_k == 0 || is_empty(&x, &[part]) {
            zeros_like(&x, [tokens, top_k, out])
        } else if native && !stepwise::is_needed(&x, [weight]) {
            let (x, ids) = (x.into_dispatch(), narrow_ids(ids).without_autodiff().into_dispatch());
            Tensor::from_dispatch(Dispatch::grouped_gemm(x, part.operand(), ids, out, *self))
        } else {
            Step::new(*self, native, Some(narrow_ids(ids))).run(x, weight).reshape([tokens, top_k, out])
        })
    }

    /// What [`experts`](Self::experts) multiplies by `down`: `silu(x·Wg)·(x·Wu)` for each token and each of its `ids`, as
    /// `[tokens, top_k, width]`.
    pub fn expert_activations(&self, x: Tensor<2>, experts: &Experts, ids: Tensor<2, Int>) -> Result<Tensor<3>> {
        let ([tokens, top_k], [gate, ..]) = (ids.dims(), experts.parts(Op::GroupedGemm(experts.count()))?);
        let product = |stack| self.grouped_gemm(x.clone(), stack, ids.clone());
        let halves = [&experts.gate].into_iter().chain(&experts.up.0).map(product).collect::<Result<_>>()?;
        Ok(composable::swiglu(Tensor::cat(halves, 2).flatten(0, 1)).reshape([tokens, top_k, gate.rows.count]))
    }

    /// A whole expert layer, from `[tokens, in]` to `[tokens, out]`.
    ///
    /// Each route, with weight `w`, computes
    ///
    /// ```text
    /// g = r(x·Wg)    u = r(x·Wu)    a = r(r(silu(g))·u)    d = r((a·Wd)·w)
    /// ```
    ///
    /// and a token's `d` are added in F32, in rank order, and rounded once more. With
    /// [`Routes::weighted_on_input`], `g = r((x·Wg)·w)`, `u = r((x·Wu)·w)` and `d = r(a·Wd)`.
    pub fn experts(&self, x: Tensor<2>, experts: &Experts, routes: &Routes) -> Result<Tensor<2>> {
        let op = Op::GroupedGemm(experts.count());
        let parts @ [_, _, down] = experts.parts(op)?;
        let (ids, weights) = (routes.ids.dims(), routes.weights.dims());
        require!(op, ids == weights, "expert ids are {ids:?}, but route weights are {weights:?}");
        check_ids(op, &x, &routes.ids)?;
        let cached = experts.through_cache(&parts, &x.device());
        let others = [routes.ids.device(), routes.weights.device()];
        let native = self.routes_natively(op, &x, &parts, cached.is_some(), &others)?;
        let stacks = experts.stacks();
        let is_stepwise = routes.weights.is_autodiff() || stepwise::is_needed(&x, stacks.iter().copied());
        require!(op, !is_stepwise || cached.is_none(), "no gradient passes through a cache of experts");
        Ok(if ids[1] == 0 || is_empty(&x, &parts) {
            zeros_like(&x, [ids[0], down.rows.count])
        } else if is_stepwise && (native || stacks.iter().any(|stack| !stack.loras().is_empty())) {
            Step::new(*self, native, Some(routes.ids())).block(x, &stacks, Some(routes))
        } else if native {
            let (x, weights) = (x.into_dispatch(), routes.weights().into_dispatch());
            let ids = routes.ids().without_autodiff().into_dispatch();
            let run = |experts| Dispatch::experts(x, experts, ids, weights, down.rows.count, routes.on_input, *self);
            Tensor::from_dispatch(with_routed(parts, cached, run))
        } else {
            composable::experts(x, parts, routes)
        })
    }
}
