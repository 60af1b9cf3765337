//! Seeded changes to valid files, through the readers that `fuzz/` fuzzes.

#[path = "../../fuzz/readers.rs"]
mod readers;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use readers::Reader;

const CASES: usize = 600;

fn mutate(input: &mut Vec<u8>, random: &mut Xoshiro256PlusPlus) {
    let mut at = random.random_range(0..input.len());
    match random.random_range(0..8) {
        0 | 1 => input[at] ^= 1 << random.random_range(0..8),
        2 => input[at] = [0, 1, 0x7f, 0xff][random.random_range(0..4)],
        3 => drop(input.remove(at)),
        4 => input.truncate(at + 1),
        // A number that is written as text stays a number.
        _ => {
            at += input[at..].iter().position(u8::is_ascii_digit).unwrap_or(0);
            let numbers = ["0", "1", "3", "-1", "65536", "4294967296", "18446744073709551615", "1e99"];
            input.splice(at..=at, numbers[random.random_range(0..numbers.len())].bytes());
        }
    }
}

#[test]
fn no_changed_input_makes_a_reader_panic() {
    for name in Reader::NAMES {
        let (reader, mut random) = (Reader::new(name).unwrap(), Xoshiro256PlusPlus::seed_from_u64(9));
        assert!(reader.seeds.iter().all(|seed| reader.accepts(seed)), "{name}");
        let changed = reader.seeds.iter().cycle().take(CASES).map(|seed| {
            let mut input = seed.clone();
            mutate(&mut input, &mut random);
            reader.accepts(&input)
        });
        let accepted = changed.filter(|&accepted| accepted).count();
        assert!((CASES / 100..CASES * 9 / 10).contains(&accepted), "{name}: {accepted} of {CASES}");
    }
}
