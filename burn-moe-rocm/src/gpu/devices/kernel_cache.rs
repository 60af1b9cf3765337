//! Where compiled kernels are kept between runs, and when they are thrown away.
//!
//! CubeCL keeps them in a database, and never removes any. A kernel serves only the build that compiled it, so each
//! build gets a folder of its own, and the folders of builds that have gone out of use are deleted.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::SystemTime;

use cubecl::config::cache::CacheConfig;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use cubecl::records::RecordLevel;

/// How many builds keep their kernels: those that were started last. One user may run several programs.
const BUILDS_KEPT: usize = 4;

/// How many processes of one build can run at once with a database each. Any more share one.
const MOST_DATABASES: usize = 32;

/// The lock file in each build's folder. A running program holds a shared lock on it, and its modification time is
/// that of the last start.
const LOCK: &str = "in-use";

/// Turns the kernel cache on, unless CubeCL has been configured or used already.
pub fn turn_on() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // The build's id is all that tells a kernel from the one that another version compiled.
        let Some(build) = buildid::build_id().filter(|_| CubeClRuntimeConfig::storage().lock().is_none()) else {
            return;
        };
        let mut config = CubeClRuntimeConfig::from_current_dir();
        config.compilation.cache = true;
        if matches!(config.environment.path, CacheConfig::Target) {
            let root = CacheConfig::Global.root().join("burn-moe");
            let folder = root.join(build.iter().map(|byte| format!("{byte:02x}")).collect::<String>());
            // A cache that cannot be written only costs time, and CubeCL reports it.
            if let Ok(lock) = claim(&folder) {
                std::mem::forget(lock);
                delete_old_builds(&root);
            }
            if let Some((name, database)) = open_unused_database(&folder) {
                std::mem::forget(database);
                config.environment.name = name;
            }
            config.environment.path = CacheConfig::Directory(folder);
            config.environment.records.level = RecordLevel::Off;
        }
        CubeClRuntimeConfig::try_set(config.override_from_env());
    });
}

/// Marks a build's folder as used now. It is not deleted while the returned file is open.
fn claim(folder: &Path) -> io::Result<File> {
    fs::create_dir_all(folder)?;
    let lock = File::options().read(true).write(true).create(true).truncate(false).open(folder.join(LOCK))?;
    lock.lock_shared()?;
    lock.set_modified(SystemTime::now())?;
    Ok(lock)
}

/// Opens the first database in `folder` that no other process has open. Returns it with its environment's name.
///
/// CubeCL would open one in Turso's experimental mode for several processes. There, a checkpoint can take the slot of a
/// reader that is just starting, which then panics. Turso keeps the mode of a process's first open, so while the result
/// lives, CubeCL gets the ordinary mode, which locks the file against other processes.
fn open_unused_database(folder: &Path) -> Option<(String, turso::Database)> {
    (0..MOST_DATABASES).find_map(|number| {
        let name = format!("kernels-{number}");
        let path = folder.join(cubecl::environment::file_name(&name));
        let database = cubecl::future::block_on(turso::Builder::new_local(path.to_str()?).build()).ok()?;
        Some((name, database))
    })
}

fn delete_old_builds(root: &Path) {
    let last_used = |folder: PathBuf| Some((fs::metadata(folder.join(LOCK)).ok()?.modified().ok()?, folder));
    let entries = fs::read_dir(root).into_iter().flatten().flatten();
    let mut builds: Vec<_> = entries.filter_map(|entry| last_used(entry.path())).collect();
    builds.sort();
    for (_, folder) in builds.iter().rev().skip(BUILDS_KEPT) {
        if let Ok(lock) = File::open(folder.join(LOCK))
            && lock.try_lock().is_ok()
        {
            // What is left is tried again at the next start.
            drop(fs::remove_dir_all(folder));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_the_latest_builds_and_running_ones_are_kept() {
        let root = tempfile::tempdir().unwrap();
        let start = |build: u64| {
            let lock = claim(&root.path().join(build.to_string())).unwrap();
            lock.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(build)).unwrap();
            lock
        };
        let _running = start(1);
        (2..=7).for_each(|build| drop(start(build)));
        fs::create_dir(root.path().join("not-a-build")).unwrap();

        delete_old_builds(root.path());
        let mut left: Vec<_> = fs::read_dir(root.path()).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        left.sort();
        assert_eq!(left, ["1", "4", "5", "6", "7", "not-a-build"]);
    }
}
