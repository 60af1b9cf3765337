//! A mixture-of-experts layer in the manner of `burn::nn`.
//!
//! ```
//! use burn::optim::{AdamConfig, GradientsParams};
//! use burn::tensor::{Device, Distribution, Tensor};
//! use burn_moe_rocm::nn::MoeConfig;
//!
//! let device = Device::flex().autodiff();
//! let mut layer = MoeConfig::new(64, 32, 8, 2).init(&device);
//! let mut optimiser = AdamConfig::new().init();
//!
//! let x = Tensor::<3>::random([2, 10, 64], Distribution::Default, &device);
//! let output = layer.forward(x.clone())?;
//! let loss = (output.hidden.clone() - x).square().mean() + output.load_balancing_loss() * 0.01;
//! let gradients = GradientsParams::from_grads(loss.backward(), &layer);
//! layer = optimiser.step(1e-3, layer, gradients);
//! # Ok::<(), burn_moe_rocm::Error>(())
//! ```

use burn::config::Config;
use burn::module::{Content, DisplaySettings, Initializer, Module, ModuleDisplay, Param, ParamId};
use burn::tensor::activation::{sigmoid, softmax};
use burn::tensor::{DType, Device, Int, Tensor};

use crate::{Experts, Layout, Ops, Router, Routes, Weight};

/// The settings of a [`Moe`].
#[derive(Config, Debug)]
pub struct MoeConfig {
    /// The width of the input and of the output.
    pub d_model: usize,
    /// The inner width of each expert.
    pub d_hidden: usize,
    /// The number of experts.
    pub num_experts: usize,
    /// The number that each token goes to.
    pub top_k: usize,
    /// Whether a token's route weights are divided by their sum.
    #[config(default = true)]
    pub renormalize: bool,
    /// Whether experts are scored by a sigmoid, and chosen with a [selection bias](Moe::selection_bias).
    #[config(default = false)]
    pub sigmoid: bool,
    /// The inner width of a shared expert, which every token goes to.
    #[config(default = "None")]
    pub d_shared: Option<usize>,
    /// How each matrix starts. The default is that of `burn::nn::Linear`.
    #[config(default = "Initializer::KaimingUniform { gain: 1.0 / 3f64.sqrt(), fan_out_only: false }")]
    pub initializer: Initializer,
}

impl MoeConfig {
    /// A new layer, for inputs of the device's default dtype.
    pub fn init(&self, device: &Device) -> Moe {
        self.init_with_dtype(device.settings().float_dtype.into(), device)
    }

    /// A new layer that computes in `dtype`. Its parameters keep the device's default dtype, as mixed precision needs.
    pub fn init_with_dtype(&self, dtype: DType, device: &Device) -> Moe {
        let Self { d_model, num_experts, .. } = *self;
        let stack = |shape @ [_, out, depth]: [usize; 3]| {
            Weight::stack(self.initializer.init_with(shape, Some(depth), Some(out), device), dtype)
        };
        let experts = |count, width| Experts::fused(stack([count, 2 * width, d_model]), stack([count, d_model, width]));
        let scorer = self.initializer.init_with([num_experts, d_model], Some(d_model), Some(num_experts), device);
        let router = Router::top(self.top_k).renormalized(self.renormalize);
        let zeros = || Param::initialized(ParamId::new(), Tensor::zeros([num_experts], (device, DType::F32)));
        Moe {
            scorer: Weight::dense(scorer, Layout::OutIn, dtype),
            selection_bias: self.sigmoid.then(zeros),
            experts: experts(num_experts, self.d_hidden),
            shared: self.d_shared.map(|width| experts(1, width)),
            router: if self.sigmoid { router.sigmoid() } else { router },
            ops: Ops::default(),
        }
    }
}

/// A linear router, and SwiGLU experts. Make one with [`MoeConfig`].
#[derive(Module, Debug)]
#[module(custom_display)]
pub struct Moe {
    /// The `[num_experts, d_model]` weight that gives the router's logits.
    pub scorer: Weight,
    /// What a sigmoid router adds to its scores to choose, but not to weigh. No gradient reaches it: lower it for the
    /// experts that get too many tokens.
    pub selection_bias: Option<Param<Tensor<1>>>,
    /// The routed experts.
    pub experts: Experts,
    /// The shared expert.
    pub shared: Option<Experts>,
    /// How experts are chosen.
    #[module(skip)]
    pub router: Router,
    /// The code that runs the layer.
    #[module(skip)]
    pub ops: Ops,
}

/// What a [`Moe`] computes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MoeOutput {
    /// `[batch, tokens, d_model]`.
    pub hidden: Tensor<3>,
    /// `[batch, tokens, num_experts]`, before the softmax or the sigmoid.
    pub router_logits: Tensor<3>,
    /// The routes of all sequences' tokens, flattened together.
    pub routes: Routes,
    is_sigmoid: bool,
}

impl Moe {
    /// Runs the layer on `[batch, tokens, d_model]`.
    ///
    /// # Errors
    ///
    /// [`Error::Argument`](crate::Error::Argument) if the input has another width, dtype or device than the layer, or
    /// `top_k` is not from 1 to `num_experts`.
    pub fn forward(&self, x: Tensor<3>) -> crate::Result<MoeOutput> {
        let [batch, tokens, width] = x.dims();
        let x = x.reshape([batch * tokens, width]);
        let logits = self.ops.linear(x.clone(), &self.scorer)?;
        let routes = self.ops.route_with(logits.clone(), self.selection_bias.as_ref().map(Param::val), self.router)?;
        let mut hidden = self.ops.experts(x.clone(), &self.experts, &routes)?;
        if let Some(shared) = &self.shared {
            hidden = hidden + self.ops.mlp(x, shared)?;
        }
        let [hidden, router_logits] =
            [hidden, logits].map(|rows| rows.clone().reshape([batch, tokens, rows.dims()[1]]));
        Ok(MoeOutput { hidden, router_logits, routes, is_sigmoid: self.router.sigmoid })
    }
}

impl MoeOutput {
    /// The share of tokens that went to each expert, as F32 `[num_experts]`. It adds up to `top_k`.
    pub fn load(&self) -> Tensor<1> {
        let (ids, experts) = (self.routes.ids(), self.router_logits.dims()[2]);
        let [tokens, top_k] = ids.dims();
        let all = Tensor::<1, Int>::arange(0..experts as i64, (&ids.device(), DType::I32)).unsqueeze::<2>();
        let shape = [tokens * top_k, experts];
        let chosen = ids.reshape([tokens * top_k, 1]).expand(shape).equal(all.expand(shape));
        chosen.float().cast(DType::F32).sum_dim(0).reshape([experts]) / tokens.max(1) as f32
    }

    /// The auxiliary loss of Switch Transformers, as transformers computes it: `num_experts` times the sum over experts
    /// of their [`load`](Self::load) times their mean probability. It is `top_k` when all are used evenly. Sigmoid scores
    /// are first divided by their sum.
    pub fn load_balancing_loss(&self) -> Tensor<1> {
        let logits = self.router_logits.clone().flatten::<2>(0, 1).cast(DType::F32);
        let experts = logits.dims()[1];
        let probabilities = match self.is_sigmoid.then(|| sigmoid(logits.clone())) {
            Some(scores) => scores.clone() / (scores.sum_dim(1) + Router::SIGMOID_FLOOR),
            None => softmax(logits, 1),
        };
        (probabilities.mean_dim(0).reshape([experts]) * self.load()).sum() * experts as f32
    }
}

impl ModuleDisplay for Moe {
    fn custom_settings(&self) -> Option<DisplaySettings> {
        DisplaySettings::new().with_new_line_after_attribute(false).optional()
    }

    fn custom_content(&self, content: Content) -> Option<Content> {
        let [_, num_experts, d_model] = self.scorer.dims();
        content.add("d_model", &d_model).add("num_experts", &num_experts).add("top_k", &self.router.top_k).optional()
    }
}
