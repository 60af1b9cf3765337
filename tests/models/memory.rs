//! The fit check.

use burn::tensor::DType::F32;
use burn_moe::{Model, Residency, Session};

use crate::support::{On, fixture};

#[test]
fn expansion_counts_and_the_refusal_gives_the_sizes() {
    let (folder, kept) = (fixture("quantised/gptq"), On::cpu_native().options(F32).with_room_for(1, 1));
    let expanded = kept.clone().with_residency(Residency::Expand);
    let [small, large] = [&kept, &expanded].map(|options| Model::open(&folder, options).unwrap().plan().memory.clone());
    assert!(2 * small.devices[0].weights < large.devices[0].weights);

    Model::load(&folder, &kept.clone().with_memory_limit(small.total())).unwrap();
    Model::load(&folder, &kept.with_memory_limit(small.total() - 1)).unwrap_err();
    let message = Model::load(&folder, &expanded.with_memory_limit(small.total())).unwrap_err().to_string();
    for part in ["does not fit", "KiB of weights", "of state for 1 × 1 tokens", "try keeping the weights as stored"] {
        assert!(message.contains(part), "{message}");
    }
}

#[test]
fn a_session_must_fit_too() {
    let options = On::cpu_native().options(F32).with_room_for(2, 16);
    let needed = Model::open(fixture("qwen3"), &options).unwrap().plan().memory.total();
    let model = Model::load(fixture("qwen3"), &options.with_memory_limit(needed)).unwrap();
    assert!(Session::new(&model, 2, 16).is_ok());
    let message = Session::new(&model, 2, 17).err().unwrap().to_string();
    assert!(message.contains("2 × 17 tokens") && message.contains("a shorter context"), "{message}");
}
