//! Times forward plus backward of one expert layer, with gradients for the tokens, the route weights and both stacks.
//!
//! `cargo bench --features cuda --bench backward -- [DEVICE] [composable]`
//!
//! A GPU takes real models' layers in BF16, and the CPU a small one in F32 with more and more experts. Each figure is
//! a median by the host's clock, beside that of the native forward pass alone.

use std::error::Error;
use std::time::Instant;

use burn::module::{Param, ParamId};
use burn::tensor::{DType, Device, Distribution, Tensor};
use burn_moe::DeviceChoice;
use burn_moe_rocm::{DeviceInfo, Experts, Ops, Policy, Router, Routes, Weight};

/// Experts, chosen experts, their width, the hidden width, and tokens.
type Sizes = [usize; 5];

fn microseconds(device: &Device, mut work: impl FnMut()) -> Result<f64, Box<dyn Error>> {
    const CALLS: usize = 4;
    let mut times = Vec::new();
    for _ in 0..9 {
        let start = Instant::now();
        (0..CALLS).for_each(|_| work());
        device.sync()?;
        times.push(start.elapsed().as_secs_f64() * 1e6 / CALLS as f64);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

fn normal<const D: usize>(shape: [usize; D], deviation: f64, dtype: DType, device: &Device) -> Tensor<D> {
    Tensor::<D>::random(shape, Distribution::Normal(0.0, deviation), device).cast(dtype)
}

fn time(ops: Ops, sizes: Sizes, dtype: DType, device: &Device) -> Result<[f64; 2], Box<dyn Error>> {
    let [experts, top_k, width, hidden, tokens] = sizes;
    let stacks = [[experts, 2 * width, hidden], [experts, hidden, width]].map(|it| normal(it, 0.02, dtype, device));
    let layer = |stacks: [Tensor<3>; 2]| {
        let [gate_up, down] = stacks.map(|it| Weight::stack(Param::initialized(ParamId::new(), it), dtype));
        Experts::fused(gate_up, down)
    };
    let [x, upstream] = [(); 2].map(|()| normal([tokens, hidden], 1.0, dtype, device));
    let routes = ops.route(normal([tokens, experts], 1.0, DType::F32, device), Router::top(top_k))?;
    // Fusion runs no op whose result has been dropped.
    let (frozen, mut output, mut gradients) = (layer(stacks.clone()), None, None);
    let forward = microseconds(device, || output = Some(Ops::default().experts(x.clone(), &frozen, &routes)))?;

    let trained = layer(stacks.map(|stack| stack.autodiff().require_grad()));
    let x = x.autodiff().require_grad();
    let routes = Routes::new(routes.ids(), routes.weights().autodiff().require_grad());
    let both = microseconds(device, || {
        gradients = None;
        let result = ops.experts(x.clone(), &trained, &routes).expect("the sizes fit together");
        // Its gradient starts as ones.
        gradients = Some((result * upstream.clone()).backward());
    })?;
    // A failed allocation shows only when a result is read.
    gradients.and_then(|gradients| x.grad(&gradients)).ok_or("no gradient")?.try_into_data()?;
    Ok([forward, both])
}

fn main() -> Result<(), Box<dyn Error>> {
    let (mut choice, mut ops) = (DeviceChoice::Auto, Ops::new(Policy::Native));
    for argument in std::env::args().skip(1) {
        match argument.as_str() {
            "--bench" => {}
            "composable" => ops = Ops::new(Policy::Composable),
            device => choice = device.parse()?,
        }
    }
    let device = choice.open()?;
    let (dtype, cases): (_, Vec<Sizes>) = if DeviceInfo::of(&device).is_host {
        (DType::F32, [8, 32, 128].map(|experts| [experts, 4, 128, 256, 256]).into())
    } else {
        let layers = [[256, 8, 512], [128, 8, 768], [64, 6, 1408]];
        (
            DType::BF16,
            layers.iter().flat_map(|&[a, b, c]| [4096, 16_384].map(|tokens| [a, b, c, 2048, tokens])).collect(),
        )
    };
    for sizes @ [experts, top_k, width, _, tokens] in cases {
        let [forward, both] = time(ops, sizes, dtype, &device)?;
        let ratio = both / forward;
        println!(
            "{experts} experts, top {top_k}, width {width}, {tokens} tokens: {both:.0}us, {ratio:.1} × {forward:.0}us"
        );
    }
    Ok(())
}
