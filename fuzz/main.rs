//! Fuzzes the reader that `READER` names. With `SEEDS`, it first writes that reader's valid inputs to that folder.

#![no_main]

mod readers;

use std::sync::LazyLock;

use readers::Reader;

static READER: LazyLock<Reader> = LazyLock::new(|| {
    let name = std::env::var("READER").unwrap_or_default();
    let reader = Reader::new(&name).unwrap_or_else(|| panic!("READER must be one of {:?}", Reader::NAMES));
    if let Some(folder) = std::env::var_os("SEEDS").map(std::path::PathBuf::from) {
        for (index, seed) in reader.seeds.iter().enumerate() {
            std::fs::write(folder.join(format!("seed-{index}")), seed).unwrap();
        }
    }
    reader
});

libfuzzer_sys::fuzz_target!(init: LazyLock::force(&READER), |input: &[u8]| {
    READER.accepts(input);
});
