//! Running a sparse block wherever its routed experts live.

use burn::tensor::Tensor;
use burn_moe_rocm::{Experts, Ops, Router, Routes, SparseBlock, Weight};

use super::Crossing;
use crate::layers::Input;
use crate::{Error, Pass, Result};

/// What a block adds to the residual stream: a tensor, or experts on the CPU that have yet to run.
#[derive(Clone, Debug)]
pub struct Branch(Work);

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "the large variant is the usual one")]
enum Work {
    Done(Tensor<2>),
    OnHost(Box<HostExperts>),
}

/// A graph cannot hold work on the CPU, so it is put off until the stage has ended.
#[derive(Clone, Debug)]
pub(super) struct HostExperts {
    pub experts: Experts,
    pub ops: Ops,
    pub x: Tensor<2>,
    pub routes: Routes,
    /// The shared expert's result.
    pub shared: Option<Tensor<2>>,
}

impl From<Tensor<2>> for Branch {
    fn from(values: Tensor<2>) -> Self {
        Self(Work::Done(values))
    }
}

impl Branch {
    /// The `[tokens, hidden_size]` values. If experts are on the CPU, this waits for them, which no graph can hold:
    /// give the branch to [`Residual::add`](crate::layers::Residual::add) as it is where you can.
    pub fn into_tensor(self) -> Result<Tensor<2>> {
        match self.0 {
            Work::Done(values) => Ok(values),
            Work::OnHost(work) => {
                let device = work.x.device();
                Crossing::new(work.x.zeros_like(), Some((*work, 1.0))).arrive(&device)
            }
        }
    }

    pub(super) fn on_host(&self) -> Option<&HostExperts> {
        if let Work::OnHost(work) = &self.0 { Some(work) } else { None }
    }
}

/// The weights and settings of a sparse block.
pub(crate) struct Block<'a> {
    pub scorer: &'a Weight,
    pub mask: Option<&'a Tensor<1>>,
    pub router: Router,
    pub experts: &'a Experts,
    /// The shared expert, and its gate.
    pub shared: Option<(&'a Experts, Option<&'a Weight>)>,
}

impl<'a> Block<'a> {
    fn with(&self, experts: &'a Experts) -> SparseBlock<'a> {
        let routed =
            self.mask.into_iter().fold(SparseBlock::new(self.scorer, self.router, experts), SparseBlock::with_mask);
        self.shared.map_or(routed, |(expert, gate)| routed.with_shared(expert, gate))
    }
}

/// [`Ops::sparse_block`]. Experts that are neither on the device of `x` nor behind a cache there are copied in for a
/// long pass, and otherwise run on the CPU.
pub(crate) fn sparse_block(ops: Ops, x: &Input, block: &Block) -> Result<(Branch, Routes)> {
    let device = block.scorer.device();
    let on_device = |experts: &Experts| -> Result<(Branch, Routes)> {
        let weights = block.with(experts);
        let fused =
            |norm| ops.normed_sparse_block(norm, weights).map(|(stream, result, routes)| (stream, (result, routes)));
        let (result, routes) = x.feed(fused, |x| ops.sparse_block(x, weights))?;
        Ok((result.into(), routes))
    };
    if block.experts.run_on(&device) {
        return on_device(block.experts);
    } else if device.is_autodiff() {
        return Err(Error::Request("training needs the whole model on one device, but experts are on the host".into()));
    }
    let x = x.tensor()?;
    if x.dims()[0] >= Pass::STREAMING_TOKENS {
        // Allocations of their own size, which the next layer's experts take over once these are done with.
        let copy = device.memory_persistent_allocations((), |()| block.experts.copied_to(&device));
        let result = on_device(&copy)?;
        drop(copy);
        // A failure shows at the next read.
        let _ = device.sync();
        return Ok(result);
    }
    let routes = ops.block_routes(x.clone(), block.with(block.experts))?;
    let shared = block.shared.map(|(expert, gate)| ops.shared_expert(x.clone(), expert, gate)).transpose()?;
    let work = HostExperts { experts: block.experts.clone(), ops, x, routes: routes.clone(), shared };
    Ok((Branch(Work::OnHost(Box::new(work))), routes))
}
