//! The SIGBUS handler belongs to the whole process, so this test has a program to itself.

#[cfg(unix)]
#[test]
fn a_file_that_shrinks_in_the_middle_of_a_read_is_an_error() {
    use std::fs::{self, File};
    use std::hint::black_box;

    use burn_moe_checkpoint::{Checkpoint, Error, WEIGHTS_FILE, catch_bus_errors, write_f32};

    const VALUES: usize = 1 << 18;

    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join(WEIGHTS_FILE);
    fs::write(folder.path().join("config.json"), "{}").unwrap();
    write_f32(&file, "ones", &[VALUES], &vec![1.0; VALUES]).unwrap();
    catch_bus_errors();
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let bytes = &checkpoint.tensor("ones").unwrap().bytes;

    let read = checkpoint.files().while_unchanged(|| {
        File::create(&file).unwrap();
        // Every page is past the end of the file now, and two threads fault on them.
        let sum = || black_box(black_box(bytes).iter().map(|&byte| u64::from(byte)).sum::<u64>());
        std::thread::scope(|scope| {
            scope.spawn(sum);
            Ok::<u64, Error>(sum())
        })
    });
    let message = read.unwrap_err().to_string();
    assert!(message.starts_with(&format!("{}: the file changed", file.display())), "{message}");
}
