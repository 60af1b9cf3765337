//! Models as Burn modules.

use burn::module::{Module, ModuleVisitor, Param};
use burn::store::{BurnpackStore, ModuleSnapshot};
use burn::tensor::DType::{self, BF16, F32};
use burn::tensor::{Device, Int, Tensor};
use burn_moe::Model;

use crate::support::{Copy, FIXTURES, On, Reference, all_logits, assert_close, fixture};

/// The dtypes of the tensors that have a row for each token.
fn vocabulary_tensors(model: &Model) -> Vec<DType> {
    struct Find(Vec<DType>);
    impl ModuleVisitor for Find {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.extend((param.val().dims()[0] == 323).then(|| param.val().dtype()));
        }
    }
    let mut found = Find(Vec::new());
    model.visit(&mut found);
    found.0
}

/// One if they are tied, and still in the stored dtype.
fn expected_vocabulary_tensors(name: &str) -> Vec<DType> {
    match name {
        "qwen3" => vec![DType::F16],
        "granite_moe" | "qwen3_5" => vec![BF16],
        _ => vec![BF16, BF16],
    }
}

fn a_saved_model_gives_the_same_logits(on: &On) {
    for name in FIXTURES {
        let (folder, files) = (fixture(name), tempfile::tempdir().unwrap());
        let (model, ids) = (on.load(&folder, F32), Reference::of(&folder).ids);
        // In another dtype, which the saved one must replace.
        let empty = || Model::empty(folder.join("config.json"), &on.options(on.half())).unwrap();

        let (record, pack) = (files.path().join("record.bpk"), files.path().join("store.bpk"));
        model.clone().save_file(&record).unwrap();
        model.save_into(&mut BurnpackStore::from_file(&pack)).unwrap();
        let mut from_store = empty();
        from_store.load_from(&mut BurnpackStore::from_file(&pack)).unwrap();

        for loaded in [empty().try_load_file(&record).unwrap(), from_store] {
            assert!(all_logits(&loaded, &ids) == all_logits(&model, &ids), "{name}");
            assert_eq!(vocabulary_tensors(&loaded), expected_vocabulary_tensors(name));
        }
    }
}

fn a_moved_model_gives_the_same_logits(on: &On) {
    for name in FIXTURES {
        let Reference { ids, logits, .. } = Reference::of(&fixture(name));
        let model = On::cpu_native().load(&fixture(name), F32);
        let moved = model.clone().to_device(&on.device);
        assert_eq!(
            (moved.devices(), vocabulary_tensors(&moved)),
            (vec![on.device.clone()], expected_vocabulary_tensors(name))
        );
        assert_close(&all_logits(&moved, &ids), &logits);
        assert!(all_logits(&moved.to_device(&Device::flex()), &ids) == all_logits(&model, &ids), "{name}");
    }
}

fn a_packed_model_is_saved_and_moved_whole(on: &On) {
    for name in ["gptq_desc_act", "quark_mxfp4"] {
        let (folder, files) = (fixture("quantised").join(name), tempfile::tempdir().unwrap());
        let (model, Reference { ids, logits, .. }) =
            (On::cpu_native().load(&folder, F32).to_device(&on.device), Reference::of(&folder));
        let (found, file) = (all_logits(&model, &ids), files.path().join("store.bpk"));
        assert_close(&found, &logits);

        model.save_into(&mut BurnpackStore::from_file(&file)).unwrap();
        // The same shapes with other values, which the record must replace.
        let other = Copy::of(&format!("quantised/{name}")).edit_tensors(|tensors| {
            tensors.values_mut().for_each(|tensor| tensor.bytes.rotate_left(4));
        });
        let mut loaded = Model::open(other.path(), &on.options(on.half())).unwrap();
        loaded.load_from(&mut BurnpackStore::from_file(&file)).unwrap();
        assert!(all_logits(&loaded, &ids) == found, "{name}");

        let mut plain = Model::empty(folder.join("config.json"), &on.options(F32)).unwrap();
        assert!(plain.load_from(&mut BurnpackStore::from_file(&file)).is_err(), "{name}");
    }
}

/// FNV-1a over each parameter's path, dtype and shape, and over format tags and packed words.
struct Digest(u64, Vec<String>);

impl Digest {
    fn add(&mut self, bytes: &[u8]) {
        let path = self.1.join(".");
        self.0 = path
            .as_bytes()
            .iter()
            .chain(bytes)
            .fold(self.0, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    }
}

impl ModuleVisitor for Digest {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.1.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.1.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.add(format!("{} {:?}", param.val().dtype().name(), param.val().dims()).as_bytes());
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.add(param.val().into_data().as_bytes());
    }
}

/// The digests pin format version 1; the tests above check its values. Renaming a module's field, or laying a weight
/// out anew, needs a migration.
#[test]
fn records_keep_their_form() {
    let forms = [
        ("granite_moe", 0xb57b_472b),
        ("qwen3", 0x6d4f_74fe),
        ("qwen3_moe", 0x7729_99f8),
        ("qwen3_5", 0xff64_5ed0),
        ("qwen3_5_moe", 0x0bd1_29da),
        ("deepseek_v2_lite", 0x9ae7_b3af),
        ("deepseek_v2", 0x7619_4810),
        ("quantised/gptq_desc_act", 0x1f4d_a891),
        ("quantised/awq", 0xa1fd_370a),
        ("quantised/quark_mxfp4", 0x3f1a_7d4c),
        ("qwen3_5_moe/model.gguf", 0x54ce_856d),
        ("deepseek_v2_lite/model.gguf", 0xfcff_108b),
    ];
    let digest = |name: &str| {
        let mut digest = Digest(0xcbf2_9ce4_8422_2325, Vec::new());
        On::cpu_native().load(&fixture(name), F32).visit(&mut digest);
        digest.0 >> 32
    };
    assert_eq!(forms.map(|(name, _)| (name, digest(name))), forms);
}

tests!(a_packed_model_is_saved_and_moved_whole on [cpu_native | gpu_native]);
tests!(a_saved_model_gives_the_same_logits on [cpu_native | gpu_native]);
tests!(a_moved_model_gives_the_same_logits on [cpu_native | gpu_native]);
