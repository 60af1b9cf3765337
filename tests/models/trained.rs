//! The trained `ibm-granite/granite-3.1-1b-a400m-instruct`.

use std::path::{Path, PathBuf};

use burn::module::Param;
use burn::tensor::DType::{self, BF16, F32};
use burn::tensor::{Tensor, TensorData};
use burn_moe::hub::{self, Files};
use burn_moe::{GenerateOptions, Tokenizer};
use burn_moe_common::layers::{Linear, RmsNorm};
use burn_moe_common::{Architecture, Checkpoint, LanguageModel, Loader};
use burn_moe_granite::GraniteMoe;
use burn_moe_rocm::{Experts, Place, Places, Router, Routes, Weight};
use safetensors::Dtype;
use serde::Deserialize;

use crate::support::{On, Stored, Tensors, all_logits, data, read_tensors, sorted_errors, write_tensors};

fn folder() -> PathBuf {
    hub::fetch("ibm-granite/granite-3.1-1b-a400m-instruct", Files::All, |_| ()).unwrap()
}

/// What transformers gave in F32.
#[derive(Deserialize)]
struct Expected {
    prompt: String,
    prompt_ids: Vec<u32>,
    greedy_ids: Vec<u32>,
    greedy_text: String,
    logprobs: Vec<f32>,
}

fn expected() -> Expected {
    burn_moe_checkpoint::read_json(&data().join("granite.json")).unwrap()
}

fn text_and_log_probabilities_match(on: &On) {
    let (expected, model, tokenizer) = (expected(), on.load(&folder(), F32), Tokenizer::load(folder()).unwrap());
    assert_eq!(tokenizer.encode(&expected.prompt, true).unwrap(), expected.prompt_ids);
    let generation = model.generate(&expected.prompt_ids, &GenerateOptions::new(expected.greedy_ids.len())).unwrap();
    assert_eq!(generation.map(Result::unwrap).collect::<Vec<_>>(), expected.greedy_ids);
    assert_eq!(tokenizer.decode(&expected.greedy_ids).unwrap(), expected.greedy_text);

    let ids = [expected.prompt_ids, expected.greedy_ids].concat();
    let log_probability = |(row, &next): (&[f32], &u32)| {
        row[next as usize] - row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() as f32
    };
    let found: Vec<f32> =
        all_logits(&model, &ids).chunks(model.vocab_size()).zip(&ids[1..]).map(log_probability).collect();
    let error = sorted_errors(&found, &expected.logprobs, found.len())[0];
    println!("largest error of a log-probability: {error:.1e}");
    assert!(error < 2e-3);
}

tests!(text_and_log_probabilities_match on [| cpu_native cpu_composable], "needs BURN_MOE_DATA and the trained model");

const LAYER: usize = 12;
const KEPT: usize = 3;

/// A few experts of a middle layer, with the residual stream that reaches that layer (normalised as
/// their input is) and the routes that their router gives it.
fn take_sample() -> Tensors {
    let (on, checkpoint, expected) = (On::cpu_native(), Checkpoint::open(folder()).unwrap(), expected());
    let (model, ids) =
        (GraniteMoe::load(&checkpoint, &on.options(F32)).unwrap(), [expected.prompt_ids, expected.greedy_ids].concat());
    let places =
        Places::new(&(0..ids.len()).map(|position| Place::new(0, position)).collect::<Vec<_>>(), &on.device).unwrap();
    let stream = model.embed(Tensor::from_data(ids.as_slice(), &on.device)).unwrap();
    let mut state = model.new_state(1, ids.len()).unwrap();
    let stream = (0..LAYER).try_fold(stream, |x, layer| model.layer(layer, x, &places, &mut state)).unwrap();

    let (mut loader, at) =
        (Loader::new(&checkpoint, &on.options(F32)).unwrap(), |name| format!("model.layers.{LAYER}.{name}"));
    let x = stream.normed(&RmsNorm::load(&mut loader, &at("post_attention_layernorm"), 1024, 1e-6).unwrap()).unwrap();
    let logits =
        Linear::load(&mut loader, &at("block_sparse_moe.router.layer"), [32, 1024]).unwrap().forward(x.clone());
    let routes = on.ops.route(logits.unwrap(), Router::top(8).renormalized(true)).unwrap();

    let computed =
        |dtype, data: TensorData| Stored { dtype, shape: data.shape().to_vec(), bytes: data.as_bytes().to_vec() };
    let experts = |name| {
        let stack = checkpoint.tensor(&at(name)).unwrap();
        Stored {
            dtype: Dtype::BF16,
            shape: [&[KEPT], &stack.shape[1..]].concat(),
            bytes: stack.bytes[..stack.bytes.len() / 32 * KEPT].to_vec(),
        }
    };
    Tensors::from([
        ("x".into(), computed(Dtype::F32, x.into_data())),
        ("ids".into(), computed(Dtype::I32, routes.ids().into_data())),
        ("weights".into(), computed(Dtype::F32, routes.weights().into_data())),
        ("gate_up".into(), experts("block_sparse_moe.input_linear.weight")),
        ("down".into(), experts("block_sparse_moe.output_linear.weight")),
    ])
}

/// `BURN_MOE_EXPERT_SAMPLE` names a file to keep the sample in, so that it can travel to a machine
/// that cannot download the model.
fn sample() -> Tensors {
    let Some(path) = std::env::var_os("BURN_MOE_EXPERT_SAMPLE") else { return take_sample() };
    if !Path::new(&path).exists() {
        write_tensors(path.as_ref(), &take_sample());
    }
    read_tensors(path.as_ref())
}

fn run_sample(on: &On, sample: &Tensors, dtype: DType) -> Vec<f32> {
    let data =
        |name: &str, stored| TensorData::from_bytes_vec(sample[name].bytes.clone(), sample[name].shape.clone(), stored);
    let stack =
        |name| Weight::stack(Param::from_tensor(Tensor::from_data(data(name, BF16), (&on.device, BF16))), dtype);
    let ids = Tensor::from_data(data("ids", DType::I32), (&on.device, DType::I32));
    let routes = Routes::new(ids, Tensor::from_data(data("weights", F32), (&on.device, F32)));
    let x = Tensor::from_data(data("x", F32), (&on.device, dtype));
    on.ops.experts(x, &Experts::fused(stack("gate_up"), stack("down")), &routes).unwrap().into_data().iter().collect()
}

fn real_experts_match_the_simd_code(on: &On) {
    let sample = sample();
    // Of the result's length. In BF16, the order of a sum flips the last bit of a few values.
    for (dtype, limit) in [(F32, 1e-5), (BF16, 2e-3)] {
        let (found, expected) = (run_sample(on, &sample, dtype), run_sample(&On::cpu_native(), &sample, dtype));
        let squares = found.iter().zip(&expected).map(|(found, expected)| (found - expected).powi(2));
        let error = (squares.sum::<f32>() / expected.iter().map(|value| value * value).sum::<f32>()).sqrt();
        println!("{dtype:?}: relative error {error:.1e}");
        assert!(error < limit);
    }
}

tests!(real_experts_match_the_simd_code on [| cpu_composable gpu_direct gpu_tiled], "needs the trained model, and its device");
