//! Experts on the CPU, and layers on several devices.

use std::path::PathBuf;

use burn::module::Module;
use burn::tensor::DType::F32;
use burn::tensor::Device;
use burn_moe::{CpuExperts, DeviceChoice, ExpertCacheSize, LoadOptions, Logits, Model, Session};

use crate::support::{Copy, On, Reference, assert_close, data, fixture};

const MODELS: [&str; 2] = ["qwen3_5_moe", "deepseek_v2"];

fn check(on: &On, folders: impl IntoIterator<Item = PathBuf>, options: &LoadOptions, devices: usize) {
    for folder in folders {
        let model = Model::load(&folder, options).unwrap();
        assert_eq!(model.devices().len(), devices, "{}", folder.display());
        on.check_model(&model, Reference::of(&folder), &folder);
    }
}

fn cpu_experts_give_the_same_logits(on: &On) {
    for layers in [CpuExperts::Layers(1), CpuExperts::ALL] {
        check(on, MODELS.map(fixture), &on.options(F32).with_cpu_experts(layers), 2);
    }
    // Granite scales its branches.
    for dtype in [F32, on.half()] {
        check(on, [fixture("granite_moe")], &on.options(dtype).with_cpu_experts(CpuExperts::ALL), 2);
    }
}

tests!(cpu_experts_give_the_same_logits on [| gpu_native]);

fn oracles_match_with_cpu_experts(on: &On) {
    check(
        on,
        MODELS.map(|name| data().join("oracles").join(name)),
        &on.options(F32).with_cpu_experts(CpuExperts::ALL),
        2,
    );
}

tests!(oracles_match_with_cpu_experts on [| gpu_native], "needs BURN_MOE_DATA, and a GPU");

fn a_long_prompt_streams_the_experts(on: &On) {
    let folder =
        Copy::of("qwen3_moe").edit_json("config.json", |config| config["max_position_embeddings"] = 2048.into());
    let ids: Vec<u32> = (0..1024).map(|at| at * 7 % 323).collect();
    // In short sequences, which an interpreted device has time for.
    let feeds: Vec<(usize, &[u32])> = ids.chunks(16).enumerate().collect();
    let last = |model: Model| Session::new(&model, 64, 16).unwrap().feed(&feeds, Logits::Last).unwrap();
    let options = on.options(F32).with_cpu_experts(CpuExperts::ALL);
    let [short, long] =
        [1023, 1024].map(|tokens| Model::load(folder.path(), &options.clone().with_room_for(1, tokens)).unwrap());
    let scratch = |model: &Model| model.plan().memory.devices[0].scratch;
    assert!(
        scratch(&long) - scratch(&short)
            > long.plan().memory.devices[1].weights / long.plan().cpu_expert_layers() as u64
    );
    assert_close(&last(long), &last(On::cpu_native().load(&folder, F32)));
}

tests!(a_long_prompt_streams_the_experts on [| gpu_native]);

fn the_fewest_layers_that_fit_are_taken(on: &On) {
    let (folder, options) =
        (fixture("qwen3_5_moe"), on.options(F32).with_room_for(1, 8).with_expert_cache(ExpertCacheSize::Off));
    let open = |options: &LoadOptions| Model::open(&folder, options).unwrap().plan().clone();
    let needed = |layers| open(&options.clone().with_cpu_experts(layers)).memory.devices[0].total();
    let [none, one, all] = [CpuExperts::Layers(0), CpuExperts::Layers(1), CpuExperts::ALL].map(needed);
    for (limit, layers) in [(none, 0), (none - 1, 1), (one, 1), (one - 1, 2)] {
        let plan = open(&options.clone().with_memory_limit(limit));
        assert!(plan.cpu_expert_layers() == layers && plan.memory.check().is_ok(), "{limit}");
        assert_eq!(plan.notes.iter().any(|note| note.contains(&format!("experts of {layers} of"))), layers > 0);
    }
    let refusal = |options: LoadOptions| Model::load(&folder, &options).unwrap_err().to_string();
    assert!(refusal(options.clone().with_memory_limit(all - 1)).contains("does not fit"));
    let message = refusal(options.clone().with_memory_limit(one).with_cpu_experts(CpuExperts::Layers(0)));
    assert!(message.contains("try more layers' experts on the CPU"), "{message}");
}

tests!(the_fewest_layers_that_fit_are_taken on [| gpu_native]);

/// On the CPU itself, the option only leaves them mapped.
#[cfg(feature = "gguf")]
fn packed_experts_stay_mapped(on: &On) {
    use burn::store::{BurnpackStore, ModuleSnapshot};
    use burn_moe::PlannedTensor;
    use burn_moe::convert::{ConvertOptions, convert};

    use crate::support::all_logits;

    let files = tempfile::tempdir().unwrap();
    let (path, record) = (files.path().join("model.gguf"), files.path().join("model.bpk"));
    convert(fixture("qwen3_5_moe"), &path, &ConvertOptions::new("q4_k_m".parse().unwrap()), |_| {
        std::ops::ControlFlow::Continue(())
    })
    .unwrap();
    let options = on.options(F32).with_cpu_experts(CpuExperts::ALL);
    let (model, ids) = (Model::load(&path, &options).unwrap(), &Reference::of(&fixture("qwen3_5_moe")).ids[..9]);
    let is_expert = |tensor: &&PlannedTensor| tensor.stored[0].0.contains("_exps");
    let experts: Vec<_> = model.plan().tensors.iter().filter(is_expert).collect();
    assert!(!experts.is_empty());
    assert!(experts.iter().all(|it| it.mapped && it.device == Device::flex() && it.encoding.dtype().is_none()));
    let expected = all_logits(&On::cpu_native().load(&path, F32), ids);
    assert_close(&all_logits(&model, ids), &expected);

    // Its record is that of any other placement.
    model.save_into(&mut BurnpackStore::from_file(&record)).unwrap();
    let mut loaded = Model::open(&path, &On::cpu_native().options(F32)).unwrap();
    loaded.load_from(&mut BurnpackStore::from_file(&record)).unwrap();
    assert!(all_logits(&loaded, ids) == expected);
    assert_close(&all_logits(&Model::load(&path, &options).unwrap().to_device(&on.device), ids), &expected);
}

#[cfg(feature = "gguf")]
tests!(packed_experts_stay_mapped on [cpu_native | gpu_native]);

#[test]
fn the_cpu_is_not_one_of_several_devices() {
    let options = LoadOptions::new(&Device::flex()).with_more_devices(&[Device::flex()]);
    assert!(Model::open(fixture("qwen3"), &options).unwrap_err().to_string().contains("cpu is named twice"));
}

mod two_devices {
    use super::*;

    fn options() -> (On, LoadOptions) {
        let (on, second) = (On::gpu_native(), DeviceChoice::Rocm(1).open().unwrap());
        let options = on.options(F32).with_more_devices(&[second]).with_room_for(1, 1);
        (on, options)
    }

    #[test]
    #[ignore = "needs two AMD GPUs"]
    fn give_the_same_logits() {
        let (on, options) = options();
        check(&on, MODELS.map(fixture), &options, 2);
        check(&on, [fixture("qwen3_5_moe")], &options.clone().with_expert_cache(ExpertCacheSize::Bytes(0)), 3);
        check(&on, [fixture("qwen3_5_moe")], &options.with_cpu_experts(CpuExperts::ALL), 3);
    }

    #[test]
    #[ignore = "needs two AMD GPUs"]
    fn take_a_long_pass_in_pieces() {
        let (folder, ids) = (fixture("qwen3_5_moe"), (0..2055).map(|at| at * 7 % 323).collect::<Vec<u32>>());
        // In short sequences, which an interpreted device has time for. One of them spans the two pieces.
        let feeds: Vec<(usize, &[u32])> = ids.chunks(15).enumerate().collect();
        let last = |model: Model| Session::new(&model, 137, 15).unwrap().feed(&feeds, Logits::Last).unwrap();
        let model = Model::load(&folder, &options().1).unwrap();
        assert_eq!(model.devices().len(), 2);
        assert_close(&last(model), &last(On::cpu_native().load(&folder, F32)));
    }

    #[test]
    #[ignore = "needs two AMD GPUs"]
    fn run_a_model_each_without_waiting_for_the_other() {
        let (on, folder) = (On::gpu_native(), fixture("qwen3_5_moe"));
        let second = On { device: DeviceChoice::Rocm(1).open().unwrap(), ..On::gpu_native() };
        let (model, Reference { ids, logits, .. }) = (second.load(&folder, F32), Reference::of(&folder));
        let (start, started) = std::sync::mpsc::channel();
        let (finish, finished) = std::sync::mpsc::channel();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                started.recv().unwrap();
                finish.send(crate::support::all_logits(&model, &ids[..2])).unwrap();
            });
            // A load has its turn on the first device while it reports progress.
            let loading = Model::load_with_progress(&folder, &on.options(F32), |_| {
                start.send(()).unwrap();
                let found = finished.recv_timeout(std::time::Duration::from_secs(600)).expect("a lock is shared");
                assert_close(&found, &logits[..2 * 323]);
                std::ops::ControlFlow::Break(())
            });
            assert!(matches!(loading, Err(burn_moe::Error::Cancelled)));
        });
    }

    #[test]
    #[ignore = "needs two AMD GPUs"]
    fn hold_a_model_that_neither_could() {
        let (folder, (on, options)) = (fixture("qwen3_5_moe"), options());
        let whole = Model::open(&folder, &on.options(F32).with_room_for(1, 1)).unwrap().plan().memory.total();
        let model = Model::load(&folder, &options.with_memory_limit(whole * 9 / 10)).unwrap();
        let (plan, Reference { ids, logits, .. }) = (model.plan(), Reference::of(&folder));
        assert_eq!((plan.cpu_expert_layers(), plan.memory.devices.len()), (0, 2));
        for on in &plan.memory.devices {
            let held: u64 = plan.tensors.iter().filter(|it| it.device == on.device).map(|it| it.bytes).sum();
            assert!(held == on.weights && on.state > 0 && on.total() > whole / 4);
        }

        let mut session = Session::new(&model, 1, 3).unwrap();
        session.feed(&[(0, &ids[..2])], Logits::Last).unwrap();
        let mut other = Session::new(&model, 1, 3).unwrap();
        other.restore(0, &session.snapshot(0).unwrap()).unwrap();
        assert_close(&other.feed(&[(0, &ids[2..3])], Logits::Last).unwrap(), &logits[2 * 323..3 * 323]);
    }
}
