//! Experts in the host's memory, behind a cache on the GPU.

use std::path::Path;

use burn::tensor::DType::F32;
use burn_moe::{ExpertCacheSize, LoadOptions, Logits, Model, PoolOptions, Session};

use crate::support::{Copy, On, Reference, all_logits, assert_close, data, fixture};

/// Options for the least cache that works, for one of half the experts, and for one of all.
fn three_sizes(on: &On, folder: &Path) -> [LoadOptions; 3] {
    let sized = |bytes| on.options(F32).with_expert_cache(ExpertCacheSize::Bytes(bytes));
    let whole = Model::open(folder, &sized(u64::MAX)).unwrap().plan().memory.devices[0].expert_cache;
    [0, whole / 2, whole].map(sized)
}

fn check(on: &On, folder: &Path) {
    let Reference { ids, logits, .. } = Reference::of(folder);
    let resident = all_logits(&on.load(folder, F32), &ids[..9]);
    let mut sizes = Vec::new();
    for options in three_sizes(on, folder) {
        let model = Model::load(folder, &options).unwrap();
        let slots = model.plan().memory.devices[0].expert_slots;
        sizes.push(slots);
        on.check_model(&model, Reference::of(folder), folder);
        assert!(all_logits(&model, &ids[..9]) == resident, "{slots} slots change the bits");

        // A decode step with more routes than the least cache has slots.
        let (count, width) = (sizes[0].min(12), model.vocab_size());
        let mut session = Session::new(&model, count, count + 1).unwrap();
        let prompts: Vec<(usize, &[u32])> = (0..count).map(|at| (at, &ids[..=at % 4])).collect();
        session.feed(&prompts, Logits::Last).unwrap();
        let next: Vec<(usize, &[u32])> = (0..count).map(|at| (at, &ids[at % 4 + 1..][..1])).collect();
        for (at, row) in session.feed(&next, Logits::Last).unwrap().chunks(width).enumerate() {
            assert_close(row, &logits[(at % 4 + 1) * width..][..width]);
        }
        assert!(session.decodes_as_graph());

        let used = model.expert_cache_use().unwrap().unwrap();
        let experts = model.plan().expert_caches().next().unwrap().plan().experts();
        assert_eq!(used.fetched > experts as u64, slots < experts, "{used:?}");
    }
    assert!(sizes[0] <= sizes[1] && sizes[1] < sizes[2], "{sizes:?}");
}

fn any_size_gives_the_reference(on: &On) {
    // The fixture of DeepSeek-V2 has only one sparse layer, which the least cache holds whole.
    check(on, &fixture("qwen3_5_moe"));
}

tests!(any_size_gives_the_reference on [| gpu_native]);

fn oracles_match_at_any_size(on: &On) {
    ["qwen3_5_moe", "deepseek_v2"].iter().for_each(|name| check(on, &data().join("oracles").join(name)));
}

tests!(oracles_match_at_any_size on [| gpu_native], "needs BURN_MOE_DATA, and a GPU");

fn long_prompts_fetch_the_next_layer_meanwhile(on: &On) {
    let folder = fixture("qwen3_5_moe");
    let ids: Vec<u32> = (0..160).map(|at| at * 7 % 323).collect();
    let feeds: Vec<(usize, &[u32])> = ids.chunks(16).enumerate().collect();
    let last = |model: &Model| Session::new(model, 10, 16).unwrap().feed(&feeds, Logits::Last).unwrap();
    let expected = last(&On::cpu_native().load(&folder, F32));
    let model = Model::load(&folder, &three_sizes(on, &folder)[1]).unwrap();
    // The first pass tells the cache its layers.
    (0..2).for_each(|_| assert_close(&last(&model), &expected));
}

tests!(long_prompts_fetch_the_next_layer_meanwhile on [| gpu_native]);

fn a_model_too_large_fills_what_is_left(on: &On) {
    let folder = Copy::of("qwen3_5_moe")
        .edit_json("config.json", |config| config["text_config"]["max_position_embeddings"] = 65_536.into());
    let mut pool = PoolOptions::default();
    pool.sequences = 9;
    let plan =
        |options: &LoadOptions| Model::open(folder.path(), &options.clone().with_pool(&pool)).unwrap().plan().clone();
    let full = plan(&on.options(F32).with_expert_cache(ExpertCacheSize::Bytes(u64::MAX)));
    let limit = full.memory.devices[0].total() - full.memory.devices[0].expert_cache / 3;

    let cached = plan(&on.options(F32).with_memory_limit(limit));
    let (gpu, slots) = (&cached.memory.devices[0], cached.expert_caches().next().unwrap().plan());
    assert!(gpu.total() <= limit && limit - gpu.total() <= gpu.expert_cache / gpu.expert_slots as u64);
    assert_eq!((cached.cpu_expert_layers(), cached.memory.size.tokens()), (0, 32_768 + pool.page_size));
    assert!(cached.notes[0].contains(&format!("caches {} of the {}", slots.slots(), slots.experts())));
    let hosted: u64 = cached.tensors.iter().filter(|it| it.cached && !it.mapped).map(|it| it.bytes).sum();
    assert_eq!(hosted, cached.memory.devices[1].weights);
}

tests!(a_model_too_large_fills_what_is_left on [| gpu_native]);

#[test]
fn the_cpu_refuses_a_cache() {
    let options = On::cpu_native().options(F32).with_expert_cache(ExpertCacheSize::Bytes(1 << 20));
    let message = Model::open(fixture("qwen3_moe"), &options).unwrap_err().to_string();
    assert!(message.contains("no cache of experts: cpu cannot read"), "{message}");
}
