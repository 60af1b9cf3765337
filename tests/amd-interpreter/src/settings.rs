//! The devices to pose as. They come from the environment, since the program under test believes it has loaded HIP.

use std::{env, path::PathBuf, process, str::FromStr, sync::LazyLock};

/// Shared memory that one workgroup may use, on every target.
pub const MAX_SHARED_BYTES: usize = 64 << 10;
pub const MAX_WORKGROUP_SIZE: u32 = 1024;
pub const MAX_GRID: [u32; 3] = [0x7fff_ffff, 0xffff, 0xffff];

/// An instruction set.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    /// CDNA 2 and 3.
    Cdna,
    Rdna2,
    Rdna3,
    Rdna4,
}

impl Family {
    /// The width of a wave in the code that CubeCL compiles.
    pub fn lanes(self) -> usize {
        if self == Self::Cdna { 64 } else { 32 }
    }
}

pub struct Target {
    pub name: String,
    /// `None` for a name that is only reported to the program. No kernel loads on such a target.
    pub family: Option<Family>,
    pub lanes: usize,
    /// On RDNA the driver counts workgroup processors, which are pairs of compute units.
    pub multiprocessors: u32,
    pub integrated: bool,
}

impl Target {
    fn named(name: String) -> Self {
        let (family, multiprocessors) = match name.as_str() {
            "gfx90a" => (Some(Family::Cdna), 104),
            "gfx942" => (Some(Family::Cdna), 304),
            "gfx1030" => (Some(Family::Rdna2), 40),
            "gfx1036" => (Some(Family::Rdna2), 1),
            "gfx1100" => (Some(Family::Rdna3), 48),
            "gfx1103" => (Some(Family::Rdna3), 6),
            "gfx1151" => (Some(Family::Rdna3), 20),
            "gfx1200" => (Some(Family::Rdna4), 16),
            "gfx1201" => (Some(Family::Rdna4), 32),
            _ => (None, 16),
        };
        let lanes = if name.starts_with("gfx9") { 64 } else { 32 };
        let integrated = matches!(name.as_str(), "gfx1036" | "gfx1103" | "gfx1151");
        Self { name, family, lanes, multiprocessors, integrated }
    }
}

pub struct Device {
    pub target: Target,
    /// The bytes that it claims to have.
    pub memory: usize,
    /// The bytes of those that other programs hold.
    pub taken: usize,
}

pub struct Settings {
    pub devices: Vec<Device>,
    /// As `hipRuntimeGetVersion` gives it.
    pub version: i32,
    /// The bytes of host memory that may be registered at a time.
    pub pinnable: usize,
    pub compile_only: bool,
    pub dump: Option<PathBuf>,
    pub report: Option<PathBuf>,
    pub objdump: PathBuf,
}

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| Settings {
    devices: devices(),
    version: variable("AMD_INTERPRETER_VERSION").unwrap_or(70_226_015),
    pinnable: variable("AMD_INTERPRETER_PINNABLE").unwrap_or(usize::MAX),
    compile_only: variable::<u8>("AMD_INTERPRETER_COMPILE_ONLY").is_some_and(|value| value != 0),
    dump: variable("AMD_INTERPRETER_DUMP"),
    report: variable("AMD_INTERPRETER_REPORT"),
    objdump: variable::<PathBuf>("LLVM_TOOLS").unwrap_or_default().join("llvm-objdump"),
});

fn devices() -> Vec<Device> {
    // A unit test fills the second device, while the others allocate on the first.
    let targets = list("AMD_INTERPRETER_TARGET", vec!["gfx1100".to_owned(); if cfg!(test) { 2 } else { 1 }]);
    let (memory, taken) = (list("AMD_INTERPRETER_MEMORY", vec![24 << 30]), list("AMD_INTERPRETER_TAKEN", vec![0]));
    let of = |values: &[usize], device: usize| values[device.min(values.len() - 1)];
    let device = |(at, name)| Device { target: Target::named(name), memory: of(&memory, at), taken: of(&taken, at) };
    targets.into_iter().enumerate().map(device).collect()
}

/// Values with commas between them.
fn list<T: FromStr>(name: &str, default: Vec<T>) -> Vec<T> {
    match variable::<String>(name) {
        Some(text) => text.split(',').map(|value| parse(name, value)).collect(),
        None => default,
    }
}

fn variable<T: FromStr>(name: &str) -> Option<T> {
    env::var(name).ok().filter(|text| !text.is_empty()).map(|text| parse(name, &text))
}

/// Exits on a bad value: an error code from HIP would read as "no GPU", and the program might go on without one.
fn parse<T: FromStr>(name: &str, text: &str) -> T {
    text.parse().unwrap_or_else(|_| {
        eprintln!("amd-interpreter: {name} must be a whole number, not `{text}`");
        process::exit(2)
    })
}
