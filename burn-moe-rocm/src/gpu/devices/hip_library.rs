//! Finding ROCm's HIP library on Linux.
//!
//! CubeCL opens only `libamdhip64.so`, a link that comes with ROCm's development files. Runtime packages and AMD's
//! Python wheels have only versioned names, such as `libamdhip64.so.7`. So the library is found and loaded here, and
//! then given the name that CubeCL asks for.

use std::env;
use std::path::{Path, PathBuf};

use libloading::Library;

use super::library_alias::alias;

const HIP: &str = "libamdhip64.so";

/// HIP's runtime compiler. CubeCL insists on loading it, although its LLVM compiler never calls it.
const HIPRTC: &str = "libhiprtc.so";

/// The versions in library names that are tried, newest first: some that are yet to come, and one that is too old, so
/// that it can be refused by its version.
const VERSIONS: std::ops::RangeInclusive<u32> = 5..=12;

/// Where the Python wheels of ROCm and of PyTorch keep the library, under an environment's root.
const WHEELS: [&str; 2] = ["lib*/python3*/*-packages/_rocm_sdk_core/lib", "lib*/python3*/*-packages/torch/lib"];

/// Loads the first HIP library that is found, or says where it looked.
pub fn load() -> Result<(), String> {
    let mut failures = Vec::new();
    for folder in folders() {
        let Some((path, library)) = open(&folder, HIP, &mut failures) else { continue };
        // CubeCL's bindings panic at a missing function, and this is the first that is called.
        // SAFETY: the symbol is not used.
        unsafe { library.get::<*const ()>(b"hipRuntimeGetVersion") }
            .map_err(|_| format!("{} is not ROCm's HIP library", path.display()))?;
        let compiler = open(&folder, HIPRTC, &mut Vec::new());
        let compiler_path = compiler.as_ref().map_or(&path, |(path, _)| path);
        for (name, path) in [(HIP, &path), (HIPRTC, compiler_path)] {
            // The loader's own search for the plain name has found it.
            if path.as_os_str() != name {
                alias(name, path.as_os_str()).map_err(|error| format!("cannot load {}: {error}", path.display()))?;
            }
        }
        // HIP leaves threads and exit handlers behind, so it must never be unloaded.
        std::mem::forget((library, compiler));
        return Ok(());
    }
    Err(match failures.first() {
        Some(failure) => format!("ROCm's HIP library cannot be loaded: {failure}"),
        None => format!(
            "ROCm's {HIP} was not found, with or without a version, in {}; install ROCm, or set ROCM_PATH to its folder",
            places_searched()
        ),
    })
}

/// The library called `name` in `folder`, with or without a version. An empty folder stands for the loader's own
/// search. A file that is there but does not load, as when a library that it needs is missing, adds to `failures`.
fn open(folder: &Path, name: &str, failures: &mut Vec<String>) -> Option<(PathBuf, Library)> {
    let versioned = VERSIONS.rev().map(|version| format!("{name}.{version}"));
    // In a folder, the plain name comes first, as it does for CubeCL. In the whole system it may be a link to an older
    // ROCm than another that is installed, as on Ubuntu 24.04.
    let names: Vec<String> = if folder.as_os_str().is_empty() {
        versioned.take_while(|name| !name.ends_with(".5")).chain([name.into(), format!("{name}.5")]).collect()
    } else {
        [name.into()].into_iter().chain(versioned).collect()
    };
    names.into_iter().map(|name| folder.join(name)).find_map(|path| {
        // SAFETY: a library of this name is ROCm's, whose initialisers are safe to run on any thread.
        match unsafe { Library::new(&path) } {
            Ok(library) => Some((path, library)),
            Err(error) => {
                if !error.to_string().starts_with(&format!("{}: cannot open shared object file", path.display())) {
                    failures.push(format!("{}: {error}", path.display()));
                }
                None
            }
        }
    })
}

/// The folders to search for the HIP library, in order. What the user chose comes first: by ROCm's variables, the
/// library path, or an active Python environment.
fn folders() -> Vec<PathBuf> {
    let mut folders = Vec::new();
    for root in roots(["ROCM_PATH", "HIP_PATH"]) {
        folders.extend([root.join("lib"), root.join("lib64"), root]);
    }
    folders.extend(env::var_os("LD_LIBRARY_PATH").iter().flat_map(env::split_paths).filter(|it| it.is_absolute()));
    for root in roots(["VIRTUAL_ENV", "CONDA_PREFIX"]) {
        folders.extend(matching(&root, "lib").chain(matching(&root, WHEELS[0])));
    }
    for pattern in ["rocm/lib", "rocm/core*/lib", "rocm-*/lib"] {
        folders.extend(matching(Path::new("/opt"), pattern));
    }
    folders.push(PathBuf::new());
    let user = env::home_dir().map(|home| home.join(".local"));
    for root in roots(["VIRTUAL_ENV", "CONDA_PREFIX"]).chain(user).chain(["/usr/local".into(), "/usr".into()]) {
        folders.extend(WHEELS.iter().flat_map(|pattern| matching(&root, pattern)));
    }
    folders
}

fn roots(variables: [&str; 2]) -> impl Iterator<Item = PathBuf> {
    variables.into_iter().filter_map(env::var_os).filter_map(|root| std::path::absolute(root).ok())
}

/// The folders under `root` that match `pattern`, last name first, so that a later version precedes an earlier one.
fn matching(root: &Path, pattern: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let pattern = format!("{}/{pattern}", glob::Pattern::escape(&root.to_string_lossy()));
    glob::glob(&pattern).into_iter().flatten().flatten().collect::<Vec<_>>().into_iter().rev()
}

fn places_searched() -> String {
    let variable = |name: &str| match env::var_os(name) {
        Some(value) => format!("{name} ({})", value.display()),
        None => format!("{name} (not set)"),
    };
    let variables =
        ["ROCM_PATH", "HIP_PATH", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"].map(variable).join(", ");
    format!("{variables}, /opt/rocm*, the system's library folders, or Python's packages under ~/.local and /usr")
}

/// Whether the library that [`load`] found has a function.
pub fn has(function: &str) -> bool {
    // SAFETY: the library is loaded already, and the symbol is not used.
    unsafe { Library::new(HIP).is_ok_and(|library| library.get::<*const ()>(function.as_bytes()).is_ok()) }
}
