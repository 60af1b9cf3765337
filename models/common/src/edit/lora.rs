//! Which of a model's weights can take an adapter, and what PEFT calls them.

use burn_moe_rocm::Lora;
use serde::{Deserialize, Serialize};

use super::{Labelled, weights};
use crate::load::Form;
use crate::{Architecture, Error, Plan, Result, Role};

/// The adapters that `Model::apply_lora` adds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LoraConfig {
    /// The rank of each adapter.
    pub rank: usize,
    /// An adapter's change is multiplied by `alpha / rank`.
    pub alpha: f32,
    /// The dense projections to adapt, by the ends of their names, such as `q_proj` or `shared_expert.up_proj`. If
    /// there are none, all within the layers are, except routers and gates of one output.
    pub targets: Vec<String>,
    /// Whether each routed expert's gate, up and down get adapters too.
    pub experts: bool,
}

impl LoraConfig {
    /// Adapters of this rank on every dense projection, with an alpha of twice the rank.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: 2.0 * rank as f32, targets: Vec::new(), experts: false }
    }

    /// Sets [`alpha`](Self::alpha).
    #[must_use]
    pub fn with_alpha(self, alpha: f32) -> Self {
        Self { alpha, ..self }
    }

    /// Sets [`targets`](Self::targets).
    #[must_use]
    pub fn with_targets(self, targets: &[&str]) -> Self {
        Self { targets: targets.iter().map(|&target| target.into()).collect(), ..self }
    }

    /// Turns on [`experts`](Self::experts).
    #[must_use]
    pub fn with_experts(self) -> Self {
        Self { experts: true, ..self }
    }
}

/// The highest rank of an adapter.
pub const MAX_RANK: usize = 1024;

/// Rows of a weight that one adapter changes.
pub struct Site {
    /// PEFT's module for each expert.
    pub modules: Vec<String>,
    pub first_row: usize,
    /// `[experts, out, in]`.
    pub shape: [usize; 3],
}

/// A module's name in the text model by itself.
pub fn plain_name(name: &str) -> String {
    name.replace("model.language_model.", "model.")
}

/// Embeddings have none, and nor do stacks that attention has absorbed.
pub fn sites(Labelled { weight, tensor, in_block }: &Labelled, plan: &Plan) -> Vec<Site> {
    let (planned, shape @ [experts, rows, depth]) = (&plan.tensors[*tensor], weight.dims());
    match (in_block, planned.layer()) {
        (Some(projections @ [_, ..]), Some(layer)) => {
            let out = rows / projections.len();
            let site = |(nth, projection)| Site {
                modules: (0..experts).map(|it| format!("model.layers.{layer}.mlp.experts.{it}.{projection}")).collect(),
                first_row: nth * out,
                shape: [experts, out, depth],
            };
            projections.iter().enumerate().map(site).collect()
        }
        _ if planned.role == Role::Dense && matches!(planned.origin.form, Form::Rows) => {
            let module = plain_name(planned.origin.names[0].trim_end_matches(".weight"));
            vec![Site { modules: vec![module], first_row: 0, shape }]
        }
        _ => Vec::new(),
    }
}

/// Gives a weight an adapter, and counts it in the plan.
pub fn attach(labelled: &mut Labelled, plan: &mut Plan, site: &Site, rank: usize, lora: Lora) -> Result<()> {
    let [experts, out, depth] = site.shape;
    *labelled.weight = labelled.weight.clone().with_lora(lora.starting_at(site.first_row))?;
    plan.tensors[labelled.tensor].bytes += (4 * experts * rank * (out + depth)) as u64;
    Ok(())
}

/// Freezes the model, and adds adapters that change nothing yet.
pub fn apply_lora<A: Architecture>(model: A, plan: &mut Plan, config: &LoraConfig) -> Result<A> {
    let LoraConfig { rank, alpha, ref targets, experts } = *config;
    if !(1..=MAX_RANK).contains(&rank) || !alpha.is_finite() {
        let problem = format!("a rank from 1 to {MAX_RANK} and a finite alpha, not {rank} and {alpha}");
        return Err(Error::Request(format!("an adapter needs {problem}")));
    }
    let mut model = model.no_grad();
    let mut unused: Vec<&String> = targets.iter().collect();
    for mut labelled in weights(&mut model, plan)? {
        if !labelled.weight.loras().is_empty() {
            return Err(Error::Request("the model has an adapter already".into()));
        }
        for site in sites(&labelled, plan) {
            let names = |target: &String| format!(".{}", site.modules[0]).ends_with(&format!(".{target}"));
            let is_wanted = match labelled.in_block {
                Some([_, ..]) => experts,
                None if targets.is_empty() => plan.tensors[labelled.tensor].layer().is_some() && site.shape[1] > 1,
                _ => targets.iter().any(names),
            };
            if is_wanted {
                unused.retain(|target| !names(target));
                let lora = Lora::init(site.shape, rank, alpha / rank as f32, &labelled.weight.device());
                attach(&mut labelled, plan, &site, rank, lora)?;
            }
        }
    }
    match unused.first() {
        Some(target) => Err(Error::Request(format!("the model has no projection {target} that can take an adapter"))),
        None => Ok(model),
    }
}
