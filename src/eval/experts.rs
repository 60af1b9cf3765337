use super::heat_map::HeatMap;

/// How often each expert was chosen, from [`Session::count_experts`](crate::Session::count_experts). Shared
/// experts, which take every token, are left out.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct ExpertUse {
    /// The layers that have a router, in order. A dense model has none.
    pub layers: Vec<LayerUse>,
}

/// The choices of one layer's router.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct LayerUse {
    /// The layer's index among all of the model's layers.
    pub layer: usize,
    /// For each expert, the tokens that went to it.
    pub counts: Vec<u64>,
}

impl ExpertUse {
    /// An SVG image of layers by experts, coloured by [load](LayerUse::loads). `title` is plain text.
    pub fn heat_map(&self, title: &str) -> String {
        HeatMap { layers: &self.layers, title }.to_string()
    }

    /// Adds the `ids` that were chosen among the `experts` of a layer.
    pub(crate) fn count(&mut self, layer: usize, experts: usize, ids: Vec<i32>) {
        let at = self.layers.partition_point(|known| known.layer < layer);
        if self.layers.get(at).is_none_or(|known| known.layer != layer) {
            self.layers.insert(at, LayerUse { layer, counts: vec![0; experts] });
        }
        for id in ids {
            if let Some(count) = self.layers[at].counts.get_mut(id as usize) {
                *count += 1;
            }
        }
    }
}

impl LayerUse {
    /// Each expert's count over the mean count, so that 1 is an even share.
    pub fn loads(&self) -> Vec<f64> {
        let total = self.counts.iter().sum::<u64>().max(1) as f64;
        let experts = self.counts.len() as f64;
        self.counts.iter().map(|&count| count as f64 * experts / total).collect()
    }

    /// The load of the busiest expert.
    pub fn peak(&self) -> f64 {
        self.loads().into_iter().fold(0.0, f64::max)
    }

    /// The entropy of the counts over the most that it can be, `ln(experts)`: 1 when they are all equal.
    pub fn evenness(&self) -> f64 {
        let experts = self.counts.len() as f64;
        let shares = self.loads().into_iter().filter(|&load| load > 0.0).map(|load| load / experts);
        if experts > 1.0 { shares.map(|share| share * share.recip().ln()).sum::<f64>() / experts.ln() } else { 1.0 }
    }

    /// The number of experts that no token went to.
    pub fn unused(&self) -> usize {
        self.counts.iter().filter(|&&count| count == 0).count()
    }
}
