//! GGUF models by type or path, revisions, and `pull`.

use std::fs;

use super::mock::{Files, fixture};
use super::{COMMIT, NEWER, User};
use crate::{assert_fails, stdout};

const WHOLE: &str = "../tests/fixtures/qwen3_5_moe/model.gguf";
const SHARDS: [&str; 2] = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"];

/// Each file holds its own name.
fn repository(names: &[&str]) -> Files {
    names.iter().map(|&name| (name.to_owned(), name.as_bytes().to_vec())).collect()
}

fn with_several() -> User {
    let user = User::new();
    let others =
        ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q2_K_XL.gguf", "m.F16.gguf", "m.BF16.gguf", "mmproj-F16.gguf"];
    user.hub.publish(COMMIT, repository(&[&SHARDS[..], &others, &["../escape-Q6_K.gguf"]].concat()));
    user
}

impl User {
    /// The path that `pull` prints, within its snapshot.
    fn pull(&self, name: &str) -> String {
        let path = stdout(self.command(&["pull", name]).output().unwrap());
        path.trim_end().split_once("/snapshots/").unwrap().1.to_owned()
    }
}

#[test]
fn a_type_or_a_path_fetches_its_shards_and_nothing_else() {
    let user = with_several();
    let choices: [(&str, &[&str]); 5] = [
        ("team/model:q4_k_m", &["m-Q4_K_M.gguf"]),
        ("hf.co/team/model:UD-Q4_K_M", &["m-UD-Q4_K_M.gguf"]),
        ("team/model:Q2_K_XL@main", &["m-UD-Q2_K_XL.gguf"]),
        ("team/model:f16", &["m.F16.gguf"]),
        ("team/model/Q8_0/m-Q8_0-00002-of-00002.gguf", &SHARDS),
    ];
    for (name, files) in choices {
        assert_eq!(user.pull(name), format!("{COMMIT}/{}", files[0]));
        assert_eq!(user.hub.downloads(), files);
    }
    user.pull("team/model:Q8_0");
    assert!(user.hub.downloads().is_empty());
}

#[test]
fn no_choice_or_a_wrong_one_gets_the_list_with_sizes() {
    let user = with_several();
    user.pull("team/model:F16");
    let listed = "for one of Q8_0/m-Q8_0-00001-of-00002.gguf (62 B), m-Q4_K_M.gguf (13 B),";
    assert_fails(&mut user.generate(), &format!("several models; add :TYPE or /FILE to its name, {listed}"));
    for kind in ["Q4_K", "Q6_K"] {
        assert_fails(&mut user.generate_with(&format!("team/model:{kind}")), &format!("it has no {kind}; add"));
    }
    user.hub.publish(NEWER, repository(&["adapter_config.json", "adapter_model.safetensors"]));
    fs::remove_dir_all(user.cache()).unwrap();
    assert_fails(&mut user.generate(), "a PEFT adapter");
}

#[test]
fn the_only_model_loads_by_the_bare_name_and_then_needs_no_hub() {
    let user = User::new();
    let config = ("config.json".to_owned(), fixture()["config.json"].clone());
    user.hub.publish(COMMIT, [("m-F32.gguf".to_owned(), fs::read(WHOLE).unwrap()), config].into());
    let expected = stdout(user.generate_with(WHOLE).output().unwrap());
    assert_eq!(stdout(user.generate().output().unwrap()), expected);
    user.hub.requests();
    assert_eq!(stdout(user.generate().output().unwrap()), expected);
    assert!(user.hub.requests().is_empty());

    // As another client would have left it.
    fs::remove_dir_all(user.cached(".listings")).unwrap();
    assert_eq!(stdout(user.generate_with("team/model:f32").env("HF_HUB_OFFLINE", "1").output().unwrap()), expected);
}

#[test]
fn only_pull_updates_a_model_and_a_revision_stays_as_it_is() {
    let user = User::new();
    assert_eq!(user.pull("team/model"), COMMIT);
    let mut newer = fixture();
    newer.get_mut("tokenizer.json").unwrap().push(b'\n');
    user.hub.publish(NEWER, newer);
    user.hub.requests();
    stdout(user.generate().output().unwrap());
    assert!(user.hub.requests().is_empty());

    assert_eq!(user.pull("team/model"), NEWER);
    assert_eq!(user.hub.downloads(), ["tokenizer.json"]);
    stdout(user.generate_with(&format!("team/model@{COMMIT}")).output().unwrap());
    assert!(user.hub.requests().is_empty());
    assert_eq!(fs::read_to_string(user.cached("refs/main")).unwrap(), NEWER);
}
