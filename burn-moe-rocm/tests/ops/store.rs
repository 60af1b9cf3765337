//! Experts on the host, behind a cache on the GPU.

use burn::module::Module;
use burn::tensor::DType::{self, BF16, F32};
use burn::tensor::Device;
use burn_moe_rocm::{CacheUse, Encoding, ExpertCache, Experts, Integers, SlotPlan};

use crate::reference::Call;
use crate::samples::sample;
use crate::support::{On, Random, values};

/// `layers` behind a cache of `budget` bytes. `None` on Vulkan, once it has refused.
fn cached(on: &On, layers: &[Experts], budget: u64) -> Option<(ExpertCache, Vec<Experts>)> {
    let forms: Vec<_> = layers.iter().map(|layer| layer.forms().unwrap()).collect();
    let cache = ExpertCache::new(SlotPlan::new(&forms, budget, u64::MAX).unwrap(), &on.device);
    if burn_moe_rocm::device_name(&on.device).starts_with("vulkan") {
        assert!(cache.unwrap_err().to_string().contains("cannot read the host's memory"));
        return None;
    }
    let cache = cache.unwrap();
    let seated = layers.iter().enumerate().map(|(index, layer)| layer.clone().cached(&cache, index)).collect();
    Some((cache, seated))
}

const SHAPE: [usize; 3] = [8, 16, 32];
/// The bytes of an F32 expert of that shape.
const EXPERT: u64 = 3 * 16 * 32 * 4;

/// Runs `experts` on `ids`, two for each token, and checks them against `layer`.
fn check(on: &On, experts: &Experts, layer: &crate::reference::Layer, ids: &[i64], random: &mut Random) {
    let (x, weights) = (random.floats(ids.len() / 2 * 32, 1.0, F32), random.floats(ids.len(), 1.0, F32));
    let found = on.ops.experts(on.tensor(&x, [ids.len() / 2, 32], F32), experts, &on.routes(ids, &weights, 2));
    on.assert_close(found.unwrap(), &layer.forward(Call::new(&x, ids, &weights, F32)), &format!("{ids:?}"));
}

fn the_least_recently_used_experts_make_way(on: &On) {
    let mut random = Random::new(90);
    let layers = [(); 3].map(|()| random.layer(SHAPE, F32));
    let hosted = layers.each_ref().map(|layer| On::cpu_native().experts(layer, [F32; 2]));
    let Some((cache, seated)) = cached(on, &hosted, 12 * EXPERT) else { return };
    assert_eq!(cache.plan().slots(), 12);

    // Each pass's experts, the latest last. Which of one pass's experts goes first is not defined, so the expected
    // count is a range.
    let (mut passes, mut fetched) = (Vec::<Vec<(usize, i64)>>::new(), [0, 0]);
    for step in 0..30 {
        let (layer, first) = (step % 3, random.below(1, 4)[0]);
        let ids = [first, first + 4];
        check(on, &seated[layer], &layers[layer], &ids, &mut random);
        for id in ids {
            let last = passes.iter().rposition(|pass| pass.contains(&(layer, id)));
            let since =
                last.map(|last| passes[last + 1..].iter().flatten().collect::<std::collections::BTreeSet<_>>().len());
            fetched[0] += u64::from(since.is_none_or(|since| since >= 12));
            fetched[1] += u64::from(since.is_none_or(|since| since >= 11));
        }
        passes.push(ids.map(|id| (layer, id)).into());
    }
    let used = cache.usage().unwrap();
    assert!(fetched[0] > 24 && fetched[1] < 50, "the routes must both hit and evict: {fetched:?}");
    assert!(used.needed == 60 && (fetched[0]..=fetched[1]).contains(&used.fetched), "{used:?}, not {fetched:?}");
}

fn long_passes_fetch_only_what_is_needed_and_absent(on: &On) {
    let mut random = Random::new(91);
    let layers = [(); 4].map(|()| random.layer(SHAPE, F32));
    let hosted = layers.each_ref().map(|layer| On::cpu_native().experts(layer, [F32; 2]));
    // Six of the eight experts, and ids that name none, in enough routes for the next layer to be fetched ahead.
    let ids: Vec<i64> = (0..128).map(|route| [0, 1, 2, 4, 5, 7, -1, 8][route % 8]).collect();
    for (slots, again) in [(8, 16..=24), (24, 1..=16), (32, 0..=0)] {
        let Some((cache, seated)) = cached(on, &hosted, slots * EXPERT) else { return };
        let mut pass = || {
            let before: CacheUse = cache.usage().unwrap();
            seated.iter().zip(&layers).for_each(|(experts, layer)| check(on, experts, layer, &ids, &mut random));
            cache.usage().unwrap().since(before)
        };
        let [first, second] = [pass(), pass()];
        assert_eq!([first.needed, first.fetched, second.needed], [24; 3]);
        assert!(again.contains(&second.fetched), "{slots} slots: {second:?}");
    }
}

fn a_cache_changes_no_bit(on: &On) {
    let mut random = Random::new(92);
    let dtype = on.half();
    let shuffled = Encoding::Integers(Integers::new(4, 64, DType::F16).with_zeros(true).shuffled(true));
    // Two layers of different sizes share the slots, with two grids and a table of groups for each expert.
    let hosted = [[Encoding::Iq2Xxs, Encoding::Q4K, shuffled], [Encoding::Q8_0, Encoding::Q4K, Encoding::Iq3S]].map(
        |encodings| {
            let [gate, up, down] =
                encodings.map(|it| sample(it, [3, 256, 256], &mut random).0.into_weight(dtype, &Device::flex()));
            Experts::new(gate, up, down)
        },
    );
    let Some((cache, seated)) = cached(on, &hosted, 0) else { return };
    assert_eq!(cache.plan().slots(), 3);
    for ids in [[2, 0], [1, 2]] {
        for (hosted, seated) in hosted.iter().zip(&seated) {
            let x = on.tensor(&random.floats(256, 1.0, BF16), [1, 256], dtype);
            let run = |experts: &Experts| {
                values(on.ops.relaxed().experts(x.clone(), experts, &on.routes(&ids, &[0.5, 0.25], 2)).unwrap())
            };
            let expected = run(&hosted.copied_to(&on.device));
            assert!(expected.iter().any(|&value| value != 0.0) && run(seated) == expected);
        }
    }
}

fn a_clone_with_other_weights_gets_its_own_experts(on: &On) {
    use burn::store::{BurnpackStore, ModuleSnapshot};

    let mut random = Random::new(93);
    let layers = [(); 2].map(|()| random.layer(SHAPE, F32));
    let [first, second] = layers.each_ref().map(|layer| On::cpu_native().experts(layer, [F32; 2]));
    let Some((_, seated)) = cached(on, &[first], u64::MAX) else { return };
    let folder = tempfile::tempdir().unwrap();
    second.save_into(&mut BurnpackStore::from_file(folder.path().join("second"))).unwrap();
    let mut loaded = seated[0].clone();
    loaded.load_from(&mut BurnpackStore::from_file(folder.path().join("second"))).unwrap();
    for (experts, layer) in [(&seated[0], 0), (&loaded, 1), (&seated[0], 0)] {
        check(on, experts, &layers[layer], &[3, 6], &mut random);
    }
    check(on, &loaded.to_device(&on.device), &layers[1], &[3, 6], &mut random);
}

tests!([| gpu_native] for
    the_least_recently_used_experts_make_way,
    long_passes_fetch_only_what_is_needed_and_absent,
    a_clone_with_other_weights_gets_its_own_experts,
);
tests!([| gpu_direct gpu_tiled] for a_cache_changes_no_bit);
