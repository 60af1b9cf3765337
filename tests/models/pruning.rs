//! Changing top-k, and ranking, masking and pruning experts.

use std::ops::ControlFlow::Continue;

use burn::tensor::DType::F32;
use burn_moe::eval::{self, EvalOptions, RankBy};
use burn_moe::{ExpertSet, Model};

use crate::support::{Copy, On, Reference, all_logits, assert_close, fixture};

/// With a shared expert, with groups, and with packed experts in three forms.
const MODELS: [&str; 5] =
    ["qwen3_5_moe", "deepseek_v2", "qwen3_5_moe/model.gguf", "quantised/gptq_desc_act", "granite_moe"];

fn ids() -> Vec<u32> {
    Reference::of(&fixture("qwen3_5_moe")).ids
}

fn best_half(model: &Model) -> ExpertSet {
    let ranking = eval::rank_experts(model, &ids(), &EvalOptions::default(), |_| Continue(())).unwrap();
    ranking.top(ranking.layers[0].counts.len() / 2, RankBy::Norm).unwrap()
}

fn a_pruned_model_gives_the_logits_of_the_masked_one(on: &On) {
    for name in &MODELS[..if crate::support::is_interpreted() { 2 } else { 5 }] {
        let model = on.load(&fixture(name), F32);
        let kept = best_half(&model);
        let [whole, masked] = [&model, &model.masked(&kept).unwrap()].map(|it| all_logits(it, &ids()));
        let pruned = model.pruned(&kept).unwrap();
        assert!(whole != masked && pruned.plan().weight_bytes() < model.plan().weight_bytes(), "{name}");
        on.check_model(&pruned, Reference { ids: ids(), logits: masked, greedy_ids: Vec::new() }, &fixture(name));
    }
}

tests!(a_pruned_model_gives_the_logits_of_the_masked_one on [cpu_native cpu_composable | gpu_native]);

#[test]
fn another_top_k_is_what_the_config_would_give() {
    let on = On::cpu_native();
    let changed = Copy::of("granite_moe").edit_json("config.json", |config| config["num_experts_per_tok"] = 1.into());
    let model = on.load(&fixture("granite_moe"), F32).with_top_k(1).unwrap();
    assert_eq!(all_logits(&model, &ids()), all_logits(&on.load(&changed, F32), &ids()));
}

/// With one expert for a token and no attention, a layer adds only its weighted output, times the fixture's 0.6.
#[test]
fn a_score_is_the_norm_of_what_an_expert_adds() {
    let (on, token) = (On::cpu_native(), [17, 17]);
    let silent = Copy::of("granite_moe").edit_tensors(|tensors| {
        tensors.iter_mut().filter(|(name, _)| name.contains("o_proj")).for_each(|(_, tensor)| tensor.bytes.fill(0));
    });
    let model = on.load(&silent, F32).with_top_k(1).unwrap();
    let scores = &eval::rank_experts(&model, &token, &EvalOptions::default(), |_| Continue(())).unwrap().layers[0];
    let output = model.forward(&token[..1]).unwrap();
    let added = output.hidden_states[scores.layer + 1].clone() - output.hidden_states[scores.layer].clone();
    let chosen = output.router_logits[0].1.clone().argmax(1).into_scalar::<i64>() as usize;
    assert_eq!((scores.counts[chosen], scores.counts.iter().sum::<u64>()), (2, 2));
    assert_close(&[scores.norms[chosen] as f32 / 2.0 * 0.6], &[added.square().sum().sqrt().into_scalar()]);
}

#[test]
fn a_set_that_cannot_be_kept_is_refused() {
    let model = On::cpu_native().load(&fixture("deepseek_v2"), F32);
    let all: Vec<usize> = (0..16).collect();
    for (layer, kept, expected) in [
        (0, &all[..], "no experts in a layer 0"),
        (1, &[0, 1, 2, 16], "none numbered 16"),
        (1, &[0, 1, 1, 2], "the expert 1 twice"),
        (1, &[0], "cannot keep only 1"),
        (1, &all[..8], "equally many experts of each of its"),
    ] {
        let message = model.pruned(&ExpertSet([(layer, kept.into())].into())).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    assert!(model.with_top_k(17).unwrap_err().to_string().contains("cannot choose 17"));
}

#[cfg(feature = "gguf")]
#[test]
fn a_pruned_model_is_written_in_either_format() {
    use burn_moe::convert::{ConvertOptions, WeightType, convert};

    let (on, folder) = (On::cpu_native(), tempfile::tempdir().unwrap());
    let options = ConvertOptions::new(WeightType::F32).with_burn_moe_only(true).with_force(true);
    // GGUF cannot hold the YaRN of the fixture that has groups.
    let names = MODELS.map(|name| name.replace("deepseek_v2", "deepseek_v2_lite"));
    for (name, out) in names.iter().flat_map(|name| ["folder", "file.gguf"].map(|out| (name, folder.path().join(out))))
    {
        let model = on.load(&fixture(name), F32);
        let (kept, written) = (best_half(&model), || all_logits(&on.load(&out, F32), &ids()));
        let masked = model.masked(&kept).unwrap();
        convert(fixture(name), &out, &options.clone().with_kept_experts(kept.clone()), |_| Continue(())).unwrap();
        assert_close(&written(), &all_logits(&masked, &ids()));

        model.pruned(&kept).unwrap().with_top_k(1).unwrap().save(&out, &options, |_| Continue(())).unwrap();
        assert_close(&written(), &all_logits(&masked.with_top_k(1).unwrap(), &ids()));
        assert!(masked.save(&out, &options, |_| Continue(())).unwrap_err().to_string().contains("prune them"));
    }
}
