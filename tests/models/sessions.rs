use std::path::Path;

use burn::tensor::DType::F32;
use burn_moe::{Logits, Session};

use crate::support::{On, Reference, assert_close, fixture};

/// One for each kind of state: keys and values, recurrent, and latent.
const KINDS: [&str; 3] = ["qwen3_moe", "qwen3_5_moe", "deepseek_v2"];

fn rows(logits: &[f32], positions: &[usize]) -> Vec<f32> {
    positions.iter().flat_map(|at| &logits[at * 323..][..323]).copied().collect()
}

fn sequences_that_share_passes_do_not_mix(on: &On) {
    KINDS.iter().for_each(|name| share_passes(on, &fixture(name)));
}

fn share_passes(on: &On, folder: &Path) {
    let (model, Reference { ids, logits, .. }) = (on.load(folder, F32), Reference::of(folder));
    let at = |positions: &[usize]| rows(&logits, positions);
    let other: Vec<u32> = ids.iter().rev().copied().collect();

    let mut session = Session::new(&model, 3, 300).unwrap();
    let found = session.feed(&[(2, &ids[..11]), (0, &ids[..3]), (1, &other)], Logits::Last).unwrap();
    assert_close(&found[..2 * 323], &at(&[10, 2]));
    for step in 0..3 {
        // The same graph, with the sequences in changing order.
        let feeds = [(0, &ids[3 + step..][..1]), (2, &ids[11 + step..][..1])];
        let (feeds, positions) =
            if step == 1 { ([feeds[1], feeds[0]], [12, 4]) } else { (feeds, [3 + step, 11 + step]) };
        assert_close(&session.feed(&feeds, Logits::Last).unwrap(), &at(&positions));
    }
    // A prompt beside a decode step, in a slot that held another sequence; then graphs old and new.
    session.reset(1).unwrap();
    assert_close(&session.feed(&[(1, &ids[..2]), (0, &ids[6..7])], Logits::All).unwrap(), &at(&[0, 1, 6]));
    assert_close(&session.feed(&[(1, &ids[2..3])], Logits::Last).unwrap(), &at(&[2]));
    assert_close(&session.feed(&[(1, &ids[3..4]), (2, &ids[14..15])], Logits::Last).unwrap(), &at(&[3, 14]));
}

tests!(sequences_that_share_passes_do_not_mix on [cpu_native cpu_composable | gpu_native]);

#[test]
fn a_feed_may_lie_across_passes() {
    for folder in KINDS.map(fixture) {
        let (model, Reference { ids, logits, .. }) = (On::cpu_native().load(&folder, F32), Reference::of(&folder));
        // The CPU's passes end every 512 tokens. The first ends no feed, and the second ends inside the second feed.
        let (mut session, long) = (Session::new(&model, 3, 1000).unwrap(), ids.repeat(25));
        let found = session.feed(&[(1, &long), (0, &ids), (2, &ids[..9])], Logits::Last).unwrap();
        assert_close(&found[323..], &rows(&logits, &[39, 8]));
    }
}

fn snapshots_and_clones_give_what_a_cold_run_gives(on: &On) {
    for folder in KINDS.map(fixture) {
        let (model, Reference { ids, logits, .. }) = (on.load(&folder, F32), Reference::of(&folder));
        let continues = |session: &mut Session, sequence| {
            assert_eq!(session.length(sequence).unwrap(), 11);
            assert_close(&session.feed(&[(sequence, &ids[11..12])], Logits::Last).unwrap(), &rows(&logits, &[11]));
            assert_close(&session.feed(&[(sequence, &ids[12..15])], Logits::Last).unwrap(), &rows(&logits, &[14]));
        };
        let mut session = Session::new(&model, 2, 300).unwrap();
        session.feed(&[(0, &ids[..10])], Logits::Last).unwrap();
        // The graph is captured here, so everything below must keep its buffers.
        session.feed(&[(0, &ids[10..11])], Logits::Last).unwrap();
        let (snapshot, mut clone) = (session.snapshot(0).unwrap(), session.clone());

        // Another continuation, then another sequence altogether.
        session.feed(&[(0, &[7])], Logits::Last).unwrap();
        session.restore(0, &snapshot).unwrap();
        continues(&mut session, 0);
        session.reset(0).unwrap();
        session.feed(&[(0, &ids[20..30])], Logits::Last).unwrap();
        for sequence in [0, 1] {
            session.restore(sequence, &snapshot).unwrap();
            continues(&mut session, sequence);
        }
        continues(&mut clone, 0);
        let mut smaller = Session::new(&model, 1, 15).unwrap();
        smaller.restore(0, &snapshot).unwrap();
        continues(&mut smaller, 0);
        assert_eq!(
            [session.decodes_as_graph(), clone.decodes_as_graph()],
            [on.device != burn::tensor::Device::flex(); 2]
        );
    }
}

tests!(snapshots_and_clones_give_what_a_cold_run_gives on [cpu_native cpu_composable | gpu_native]);

#[test]
fn a_snapshot_that_does_not_fit_is_refused_and_changes_nothing() {
    let (on, folder) = (On::cpu_native(), fixture("qwen3_5_moe"));
    let (model, other, Reference { ids, logits, .. }) =
        (on.load(&folder, F32), on.load(&fixture("qwen3"), F32), Reference::of(&folder));
    let mut session = Session::new(&model, 1, 4).unwrap();
    session.feed(&[(0, &ids[..3])], Logits::Last).unwrap();
    for (source, message) in [(&model, "5 rows do not fit a cache of 4"), (&other, "another model")] {
        let mut longer = Session::new(source, 1, 5).unwrap();
        longer.feed(&[(0, &[1; 5])], Logits::Last).unwrap();
        assert!(session.restore(0, &longer.snapshot(0).unwrap()).unwrap_err().to_string().contains(message));
    }
    assert_close(&session.feed(&[(0, &ids[3..4])], Logits::Last).unwrap(), &rows(&logits, &[3]));
}

#[test]
fn more_tokens_than_one_pass_takes_are_fed_in_several() {
    let folder = fixture("qwen3_5_moe");
    let (model, Reference { ids, logits, .. }) = (On::cpu_native().load(&folder, F32), Reference::of(&folder));
    let feeds: Vec<_> = (0..110).map(|sequence| (sequence, &ids[..])).collect();
    let found = Session::new(&model, 110, 40).unwrap().feed(&feeds, Logits::Last).unwrap();
    assert_close(&found, &logits[39 * 323..].repeat(110));
}

#[test]
fn a_refused_feed_names_its_cause_and_changes_nothing() {
    let folder = fixture("qwen3");
    let (model, Reference { ids, logits, .. }) = (On::cpu_native().load(&folder, F32), Reference::of(&folder));
    let mut session = Session::new(&model, 2, 4).unwrap();
    let refused: [((usize, &[u32]), &str); 5] = [
        ((1, &[323]), "the token id 323 is outside the vocabulary of 323"),
        ((1, &[]), "there are no tokens to feed"),
        ((1, &[1; 5]), "5 tokens do not fit the context of 4"),
        ((0, &[1]), "the sequence 0 is fed twice in one call"),
        ((2, &[1]), "the session has 2 sequences, and none numbered 2"),
    ];
    for (feed, message) in refused {
        assert_eq!(session.feed(&[(0, &[7]), feed], Logits::Last).unwrap_err().to_string(), message);
    }
    assert_close(&session.feed(&[(0, &ids[..4])], Logits::All).unwrap(), &logits[..4 * 323]);

    let refusal = |sequences, context| Session::new(&model, sequences, context).err().unwrap().to_string();
    assert!(refusal(1, 4097).contains("1 to 4096"));
    assert!(refusal(1 << 40, 4096).contains("does not fit"));
}

fn sessions_on_two_threads_share_a_model(on: &On) {
    let folder = fixture("qwen3");
    let (model, Reference { ids, logits, .. }) = (on.load(&folder, F32), Reference::of(&folder));
    let run = || {
        for _ in 0..3 {
            let mut session = Session::new(&model, 1, 3).unwrap();
            let found = ids[..3].chunks(1).flat_map(|id| session.feed(&[(0, id)], Logits::Last).unwrap());
            assert_close(&found.collect::<Vec<_>>(), &logits[..3 * 323]);
            assert_eq!(session.decodes_as_graph(), on.device != burn::tensor::Device::flex());
        }
    };
    std::thread::scope(|scope| drop([scope.spawn(run), scope.spawn(run)]));
}

tests!(sessions_on_two_threads_share_a_model on [cpu_native | gpu_native]);

fn tokens(chosen: burn_moe::Result<Vec<Vec<burn_moe::Result<u32>>>>) -> Vec<Vec<u32>> {
    chosen.unwrap().into_iter().map(|ids| ids.into_iter().map(Result::unwrap).collect()).collect()
}

fn a_sequence_that_meets_nan_fails_alone(on: &On) {
    let Reference { ids, logits, .. } = Reference::of(&fixture("qwen3_moe"));
    let bad = (0..323).find(|id| !ids.contains(id)).unwrap();
    let folder = crate::support::Copy::of("qwen3_moe").edit_tensors(|tensors| {
        let table = &mut tensors.get_mut("model.embed_tokens.weight").unwrap().bytes;
        let row = table.len() / 323;
        table.chunks_mut(row).nth(bad as usize).unwrap().fill(0xff);
    });
    let model = on.load(&folder, F32);
    let mut session = Session::new(&model, 2, 4).unwrap();
    let chosen = session.feed_greedy(&[(0, &[bad]), (1, &ids[..1])], 1).unwrap();
    assert!(chosen[0][0].as_ref().unwrap_err().to_string().contains("NaN"));
    assert!(chosen[1][0].is_ok());
    // Nor does it leave anything behind in its slot.
    session.reset(0).unwrap();
    assert_close(&session.feed(&[(0, &ids[..1]), (1, &ids[1..2])], Logits::Last).unwrap(), &rows(&logits, &[0, 1]));
}

tests!(a_sequence_that_meets_nan_fails_alone on [cpu_native | gpu_native]);

fn greedy_steps_follow_the_largest_logits(on: &On) {
    let likeliest = |row: &[f32]| (0..323).fold(0, |best, id| if row[id] > row[best] { id } else { best }) as u32;
    for folder in KINDS.map(fixture) {
        let (model, Reference { ids, logits, .. }) = (on.load(&folder, F32), Reference::of(&folder));
        let [mut session, mut slow] = [(); 2].map(|()| Session::new(&model, 2, 12).unwrap());
        let prompts = [(1, &ids[..5]), (0, &ids[..2])];
        let mut last = tokens(session.feed_greedy(&prompts, 9)).concat();
        assert_eq!(last, [4, 1].map(|at| likeliest(&rows(&logits, &[at]))));
        slow.feed(&prompts, Logits::Last).unwrap();

        // How many steps a call takes depends on the device's speed, but none passes the context.
        while session.length(1).unwrap() < 12 {
            let chosen = tokens(session.feed_greedy(&[(1, &last[..1]), (0, &last[1..])], 4));
            assert!((1..=4).contains(&chosen[0].len()) && chosen[0].len() == chosen[1].len());
            for (&first, &second) in chosen[0].iter().zip(&chosen[1]) {
                let logits = slow.feed(&[(1, &last[..1]), (0, &last[1..])], Logits::Last).unwrap();
                last = logits.chunks(323).map(likeliest).collect();
                assert_eq!(last, [first, second]);
            }
            assert_eq!(session.length(0).unwrap(), slow.length(0).unwrap());
        }
    }
}

tests!(greedy_steps_follow_the_largest_logits on [cpu_native cpu_composable | gpu_native]);
