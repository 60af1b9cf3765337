//! GGUF files from llama.cpp's converter, which hold the fixtures' weights without loss; and broken ones.

use std::fs;
use std::path::PathBuf;

use burn::tensor::DType::F32;
use burn_moe::Tokenizer;

use crate::support::{Copy, On, Reference, all_logits, assert_close, assert_refused, data, fixture};

const WHOLE: [&str; 3] = ["granite_moe", "qwen3_5_moe", "deepseek_v2_lite"];

fn shard(number: usize) -> String {
    format!("model-{number:05}-of-00003.gguf")
}

fn logits_equal_those_of_the_safetensors(on: &On) {
    for folder in WHOLE.map(fixture) {
        let path = folder.join("model.gguf");
        on.check_model(&on.load(&path, F32), Reference::of(&folder), &path);
    }
}

tests!(logits_equal_those_of_the_safetensors on [cpu_native cpu_composable | gpu_native]);

#[test]
fn any_shard_or_their_folder_opens_the_whole_and_a_missing_one_is_named() {
    let (copy, Reference { ids, logits, .. }) = (Copy::of("split"), Reference::of(&fixture("qwen3")));
    for path in [1, 2, 3].map(|number| copy.join(shard(number))).into_iter().chain([copy.to_path_buf()]) {
        assert_close(&all_logits(&On::cpu_native().load(&path, F32), &ids), &logits);
        Tokenizer::load(path).unwrap();
    }
    fs::remove_file(copy.join(shard(2))).unwrap();
    assert_refused(&copy.join(shard(3)), &[&shard(2), "os error 2"]);
    fs::rename(copy.join(shard(1)), copy.join("renamed.GGUF")).unwrap();
    assert_refused(&copy.join("renamed.GGUF"), &["one of 3 shards"]);
    assert_refused(&copy, &["holds several models"]);
}

#[test]
fn the_tokenizer_comes_from_the_metadata() {
    for folder in WHOLE.map(fixture) {
        let (tokenizer, original) =
            (Tokenizer::load(folder.join("model.gguf")).unwrap(), Tokenizer::load(&folder).unwrap());
        let prompt = fs::read_to_string(folder.join("prompt.txt")).unwrap();
        assert_eq!(tokenizer.encode(&prompt, true).unwrap(), Reference::of(&folder).ids);
        assert_eq!(tokenizer.end_tokens(), original.end_tokens());

        let text = format!("a{}é 🦙", original.decode(original.end_tokens()).unwrap());
        let ids = tokenizer.encode(&text, false).unwrap();
        assert_eq!((&ids, tokenizer.decode(&ids).unwrap()), (&original.encode(&text, false).unwrap(), text));
    }
}

/// A changed copy of a file.
struct Edited(PathBuf, tempfile::TempDir);

impl Edited {
    fn new(path: PathBuf, edit: impl FnOnce(&mut Vec<u8>)) -> Self {
        let (mut bytes, folder) = (fs::read(path).unwrap(), tempfile::tempdir().unwrap());
        edit(&mut bytes);
        fs::write(folder.path().join("edited.gguf"), bytes).unwrap();
        Self(folder.path().join("edited.gguf"), folder)
    }

    /// Granite's, with `new` written `skip` bytes after the end of the first `text`.
    fn after(text: &str, skip: isize, new: &[u8]) -> Self {
        Self::new(fixture("granite_moe/model.gguf"), |bytes| {
            let end = bytes.windows(text.len()).position(|window| window == text.as_bytes()).unwrap() + text.len();
            bytes[end.strict_add_signed(skip)..][..new.len()].copy_from_slice(new);
        })
    }
}

#[test]
fn a_file_without_a_tokenizer_still_takes_ids() {
    let Edited(path, _folder) = Edited::after("gpt2", -4, b"none");
    assert_eq!(all_logits(&On::cpu_native().load(&path, F32), &[1]).len(), 323);
    assert!(Tokenizer::load(path).err().unwrap().to_string().contains("has no tokenizer"));
}

#[test]
fn broken_files_and_unsupported_types_are_refused_by_name() {
    // A matrix's entry is its name, a rank of 4 bytes, two sizes of 8, a type of 4 and an offset.
    const QUERY: &str = "blk.0.attn_q.weight";
    let huge = (u64::MAX / 2).to_le_bytes();
    let cases: [(&str, isize, &[u8], &str); 15] = [
        ("GGUF", -4, b"<htm", "not a GGUF file"),
        ("GGUF", 0, &[0, 0, 0, 3], "GGUF version"),
        ("GGUF", 4, &huge, "tensors, which is too many"),
        ("general.architecture", 4, &huge, "cut short"),
        ("general.architecture", 12, b"x", r#"unknown architecture: general.architecture is "xranitemoe""#),
        ("tokenizer.ggml.tokens", 8, &huge, "items in an array"),
        ("granitemoe.block_count", -1, b"x", "granitemoe.block_count is null"),
        (QUERY, 0, &[9], "has 9 dimensions"),
        (QUERY, 20, &[15], "is Q8_K, which is not supported"),
        (QUERY, 20, &[41], "is Q1_0, which is not supported"),
        (QUERY, 20, &[12], "not whole blocks of Q4_K"),
        (QUERY, 31, &[1], "past the end"),
        (QUERY, 24, &[1], "misaligned, or overlaps"),
        (QUERY, 12, &[1], "calls for [64, 64]"),
        (QUERY, -8, b"k", "is also in"),
    ];
    for (text, skip, new, message) in cases {
        assert_refused(&Edited::after(text, skip, new).0, &["edited.gguf", message]);
    }
    let cut = Edited::new(fixture("granite_moe/model.gguf"), |bytes| bytes.truncate(bytes.len() - 40));
    assert_refused(&cut.0, &["past the end"]);
}

#[test]
#[ignore = "needs BURN_MOE_DATA"]
fn llama_cpps_tokenizer_cases_pass() {
    let path = data().join("text/ggml-vocab-deepseek-llm.gguf");
    let tokenizer = Tokenizer::load(&path).unwrap();
    let [texts, ids] = ["inp", "out"].map(|kind| fs::read_to_string(path.with_added_extension(kind)).unwrap());
    let texts: Vec<_> = texts.split_terminator("\n__ggml_vocab_test__\n").collect();
    assert!(texts.len() > 40 && texts.len() == ids.lines().count());
    for (text, ids) in texts.into_iter().zip(ids.lines()) {
        let ids: Vec<u32> = ids.split_whitespace().map(|id| id.parse().unwrap()).collect();
        assert_eq!((tokenizer.encode(text, false).unwrap(), tokenizer.decode(&ids).unwrap()), (ids, text.to_owned()));
    }
    assert_eq!((tokenizer.encode("", true).unwrap(), tokenizer.end_tokens()), (vec![100_000], &[100_001][..]));
}

#[test]
#[ignore = "needs BURN_MOE_DATA"]
fn quantised_files_have_their_checkpoints_tokenizer_and_template() {
    for name in ["qwen3", "qwen3_5", "deepseek_v2_lite"] {
        let folder = data().join("oracles").join(name);
        let [built, original] =
            [folder.join("model-Q4_K_M.gguf"), folder.clone()].map(|path| Tokenizer::load(path).unwrap());
        let text = fs::read_to_string(folder.join("prompt.txt")).unwrap() + "<think>e\u{301}</think><|im_end|>";
        assert_eq!(built.encode(&text, true).unwrap(), original.encode(&text, true).unwrap(), "{name}");
        assert!(built.chat_template().is_some() && built.chat_template() == original.chat_template(), "{name}");
        assert!(original.end_tokens().iter().all(|id| built.end_tokens().contains(id)), "{name}");
    }
}
