//! An architecture from outside the library: the OLMoE of `examples/`, against transformers.

#[path = "../../examples/olmoe/model.rs"]
mod model;

use std::ops::ControlFlow;

use burn::tensor::DType::F32;
use burn::tensor::{Device, Tensor};
use burn_moe::engine::{Engine, EngineOptions, Request};
use burn_moe::eval::{self, EvalOptions};
use burn_moe::{CpuExperts, Logits, Model, Sampling, Session, Tokenizer};
use model::Olmoe;

use crate::support::{On, Reference, assert_close, assert_refused, fixture, read_tensors};

fn load(on: &On) -> Model<Olmoe> {
    Model::load_as(fixture("olmoe"), &on.options(F32)).unwrap()
}

fn values(tensors: impl IntoIterator<Item = Tensor<2>>) -> Vec<f32> {
    tensors.into_iter().flat_map(|tensor| tensor.into_data().iter().collect::<Vec<f32>>()).collect()
}

fn its_tensors_match(on: &On) {
    let Reference { ids, logits, .. } = Reference::of(&fixture("olmoe"));
    let expected = read_tensors(&fixture("olmoe/reference.safetensors"));
    for layers in [CpuExperts::Layers(0), CpuExperts::ALL] {
        let model = Model::load_as::<Olmoe>(fixture("olmoe"), &on.options(F32).with_cpu_experts(layers)).unwrap();
        let output = model.forward(&ids).unwrap();
        let (layers, router_logits): (Vec<usize>, Vec<_>) = output.router_logits.into_iter().unzip();
        assert_eq!(layers, [0, 1]);
        assert_close(&values([output.logits]), &logits);
        assert_close(&values(output.hidden_states), &expected["hidden_states"].floats());
        assert_close(&values(router_logits), &expected["router_logits"].floats());
    }
}

tests!(its_tensors_match on [cpu_native cpu_composable | gpu_native]);

fn it_runs_in_sessions_and_the_engine(on: &On) {
    let Reference { ids, logits, greedy_ids } = Reference::of(&fixture("olmoe"));
    let model = load(on);
    let mut session = Session::new(&model, 1, 40).unwrap();
    session.feed(&[(0, &ids[..37])], Logits::Last).unwrap();
    assert_close(&session.feed(&[(0, &ids[37..38])], Logits::Last).unwrap(), &logits[37 * 323..38 * 323]);
    assert_eq!(session.decodes_as_graph(), on.device != Device::flex());
    assert_close(&values([session.forward(&[(0, &ids[38..])]).unwrap().logits]), &logits[38 * 323..]);
    drop(session);

    let options = EngineOptions::default().with_sequences(1).with_context(64);
    let engine = Engine::new(model, Tokenizer::load(fixture("olmoe")).unwrap(), &options).unwrap();
    let reply = engine.submit(Request::tokens(ids).with_max_tokens(12).with_sampling(&Sampling::default())).unwrap();
    assert_eq!(reply.flat_map(|event| event.unwrap().ids).collect::<Vec<_>>(), greedy_ids);
}

tests!(it_runs_in_sessions_and_the_engine on [cpu_native | gpu_native]);

#[test]
fn it_can_be_evaluated() {
    let Reference { ids, logits, .. } = Reference::of(&fixture("olmoe"));
    let loss = |(row, &next): (&[f32], &u32)| {
        row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() - f64::from(row[next as usize])
    };
    let expected = logits.chunks(323).zip(&ids[1..]).map(loss).sum::<f64>() / 39.0;
    let report =
        eval::perplexity(&load(&On::cpu_native()), &ids, &EvalOptions::default(), |_| ControlFlow::Continue(()));
    assert!((report.unwrap().perplexity.value.ln() - expected).abs() < 1e-3);
}

#[test]
fn it_is_no_built_in_family() {
    assert_refused(&fixture("olmoe"), &["unknown architecture", "olmoe", "granitemoe"]);
}
