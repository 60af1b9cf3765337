//! The part of a model that one of several processes holds.

use std::ops::Range;

use super::Plan;
use super::memory::Needs;
use super::placement::{Site, divide};
use crate::{Error, LanguageModel, Result};

/// A run of layers, with or without what is in no layer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Share {
    /// The layers.
    pub layers: Range<usize>,
    /// Whether it has the embedding, the final norm and the output layer.
    pub has_vocabulary: bool,
}

impl Share {
    pub(super) fn holds(&self, site: Site) -> bool {
        site.layer.map_or(self.has_vocabulary, |layer| self.layers.contains(&layer))
    }
}

impl Plan {
    /// What this process holds, unless that is the whole model.
    #[doc(hidden)]
    pub fn share(&self) -> Option<&Share> {
        self.placement.share.as_ref()
    }

    /// Takes the tensors that other processes hold out of the plan. Their parameters stay empty.
    pub(super) fn keep_share(&mut self, model: &dyn LanguageModel) -> Result<()> {
        let Some(share) = &self.placement.share else { return Ok(()) };
        let (layers, count) = (&share.layers, model.config().num_hidden_layers);
        if layers.start > layers.end || layers.end > count {
            return Err(Error::Request(format!("a model of {count} layers has none numbered {layers:?}")));
        }
        let others = self.tensors.extract_if(.., |tensor| !share.holds(tensor.site));
        self.unfilled.extend(others.filter_map(|tensor| tensor.origin.param));
        Ok(())
    }

    /// Divides the layers of a whole model between its own devices and workers that have this much memory, so that all
    /// are equally full. Returns where each worker's layers start, and where the last one's end.
    #[doc(hidden)]
    pub fn divide_among(&self, model: &dyn LanguageModel, workers: &[u64]) -> Vec<usize> {
        let needs = Needs::new(self, model, self.memory.size);
        let placement = self.placement.without_hosting();
        let rooms: Vec<_> = (0..placement.devices.len()).map(|stage| needs.room(&placement, stage)).collect();
        let here = rooms.iter().map(|&(fixed, limit)| limit.saturating_sub(fixed)).fold(0, u64::saturating_add);
        // A worker needs what a second device would.
        let fixed = needs.fixed(&placement, 0, false);
        let left = [here].into_iter().chain(workers.iter().map(|memory| memory.saturating_sub(fixed)));
        divide(&needs.layer_sizes(&placement), &left.map(|left| (0, left.max(1))).collect::<Vec<_>>())
    }
}
