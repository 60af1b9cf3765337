//! Reads a kernel out of an HSA code object: its descriptor, its metadata and its disassembly.

use std::{
    fmt::Display,
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Arc,
};

use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol};
use rmpv::Value;

use crate::{
    parse,
    program::{self, Instruction},
    settings::{Family, SETTINGS, Target},
};

pub struct Kernel {
    pub name: String,
    pub target: String,
    pub family: Family,
    /// Where the code object was dumped, if it was.
    pub path: Option<PathBuf>,
    pub instructions: Vec<Instruction>,
    /// The code object as it would be loaded. Kernels read constant tables from it.
    pub image: Arc<[u8]>,
    /// Each with its offset in the argument block.
    pub arguments: Vec<(usize, Argument)>,
    pub descriptor: Descriptor,
    pub resources: Resources,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Argument {
    Buffer,
    GridSize(usize),
    WorkgroupSize(usize),
    DynamicSharedBytes,
}

/// Which registers hold what when a wave starts.
pub struct Descriptor {
    /// One bit for each optional value in the first scalar registers, in the order in which they are laid out.
    pub user_sgprs: u32,
    /// The workgroup's position follows this many registers.
    pub user_sgpr_count: usize,
    pub workgroup_ids: [bool; 3],
    /// How many axes of its position in the workgroup a lane is given.
    pub lane_axes: usize,
}

#[derive(Default)]
pub struct Resources {
    /// On CDNA this includes the accumulation registers.
    pub vgprs: usize,
    pub sgprs: usize,
    pub vgpr_spills: usize,
    pub sgpr_spills: usize,
    /// For each lane.
    pub scratch_bytes: usize,
    /// The fixed part only. CubeCL asks for all of its shared memory at launch.
    pub shared_bytes: usize,
    pub argument_bytes: usize,
    pub max_workgroup_size: usize,
}

impl Kernel {
    pub fn load(bytes: &[u8], name: &str, target: &Target) -> Result<Self, String> {
        let family = target.family.ok_or_else(|| format!("{} is not a target that can be interpreted", target.name))?;
        let disassembly = disassemble(bytes, family)?;
        // Before decoding, since a kernel that fails to decode is the one that somebody wants to read.
        let path = SETTINGS
            .dump
            .as_ref()
            .map(|folder| dump(folder, &format!("{}-{name:.100}", target.name), bytes, &disassembly))
            .transpose()?;

        let file = object::File::parse(bytes).map_err(malformed)?;
        let symbol = |name: &str| file.symbol_by_name(name).ok_or_else(|| malformed(format!("no symbol {name}")));
        let code = symbol(name)?;
        let mut listing = parse::listing(&disassembly);
        listing.retain(|(address, _)| (code.address()..code.address() + code.size()).contains(address));

        let image = image(&file)?;
        let at = symbol(&format!("{name}.kd"))?.address() as usize;
        let descriptor = Descriptor::read(image.get(at..at + 64).ok_or_else(|| malformed("no descriptor"))?, family)?;
        let metadata = metadata(&file, name).ok_or_else(|| malformed("no metadata"))?;
        Ok(Self {
            name: name.to_owned(),
            target: target.name.clone(),
            family,
            path,
            instructions: program::decode(&listing, family)?,
            image: image.into(),
            arguments: arguments(&metadata)?,
            descriptor,
            resources: Resources::read(&metadata)?,
        })
    }

    pub fn buffers(&self) -> usize {
        self.arguments.iter().filter(|(_, argument)| *argument == Argument::Buffer).count()
    }
}

/// HIP is given a code object without its length. The linker puts the section headers last.
pub fn file_size(header: &[u8; 64]) -> Option<usize> {
    let (table, entry_bytes, entries) = (integer(&header[40..48]), integer(&header[58..60]), integer(&header[60..62]));
    header.starts_with(b"\x7fELF\x02").then(|| table + entry_bytes * entries)
}

/// A little-endian number.
fn integer(bytes: &[u8]) -> usize {
    bytes.iter().rev().fold(0_usize, |value, &byte| (value << 8) | usize::from(byte))
}

fn malformed(reason: impl Display) -> String {
    format!("malformed code object: {reason}")
}

fn disassemble(bytes: &[u8], family: Family) -> Result<String, String> {
    let failed = |error: std::io::Error| format!("{}: {error}", SETTINGS.objdump.display());
    let mut command = Command::new(&SETTINGS.objdump);
    command.args(["--disassemble", "--disassemble-zeroes", "-"]);
    if matches!(family, Family::Rdna3 | Family::Rdna4) {
        // Without this, the high half of v2 is printed as v130.
        command.arg("--mattr=+real-true16");
    }
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().map_err(failed)?;
    // The disassembler reads all of its input before it writes, so the two pipes cannot block each other.
    let written = child.stdin.take().expect("stdin is piped").write_all(bytes);
    let output = child.wait_with_output().map_err(failed)?;
    if !output.status.success() {
        return Err(format!("{}: {}", SETTINGS.objdump.display(), output.status));
    }
    written.map_err(failed)?;
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Names the files by content, since one kernel name has many specialisations and processes may share the folder.
fn dump(folder: &Path, name: &str, bytes: &[u8], disassembly: &str) -> Result<PathBuf, String> {
    let mut hasher = DefaultHasher::new();
    bytes.hash(&mut hasher);
    let path = folder.join(format!("{name}-{:016x}.hsaco", hasher.finish()));
    fs::create_dir_all(folder)
        .and_then(|()| fs::write(&path, bytes))
        .and_then(|()| fs::write(path.with_extension("s"), disassembly))
        .map_err(|error| format!("{}: {error}", path.display()))?;
    Ok(path)
}

fn image(file: &object::File<'_>) -> Result<Vec<u8>, String> {
    let mut image = Vec::new();
    for segment in file.segments() {
        let (start, data) = (segment.address() as usize, segment.data().map_err(malformed)?);
        image.resize(image.len().max(start + data.len()), 0);
        image[start..start + data.len()].copy_from_slice(data);
    }
    Ok(image)
}

/// The kernel's entry in the MessagePack document that is the code object's only note.
fn metadata(file: &object::File<'_>, name: &str) -> Option<Value> {
    let note = file.section_by_name(".note")?.data().ok()?;
    // A note is three words (the sizes of its owner's name and of its content, and its type), that name, the content.
    let mut content = note.get(12 + integer(note.get(..4)?).next_multiple_of(4)..)?;
    let document = rmpv::decode::read_value(&mut content).ok()?;
    document["amdhsa.kernels"].as_array()?.iter().find(|kernel| kernel[".name"].as_str() == Some(name)).cloned()
}

fn number(map: &Value, key: &str) -> Result<usize, String> {
    map[key].as_u64().map(|value| value as usize).ok_or_else(|| malformed(format!("no {key} in the metadata")))
}

fn arguments(metadata: &Value) -> Result<Vec<(usize, Argument)>, String> {
    let mut arguments = Vec::new();
    for entry in metadata[".args"].as_array().into_iter().flatten() {
        let argument = match entry[".value_kind"].as_str().unwrap_or_default() {
            "global_buffer" => Argument::Buffer,
            "hidden_block_count_x" => Argument::GridSize(0),
            "hidden_block_count_y" => Argument::GridSize(1),
            "hidden_block_count_z" => Argument::GridSize(2),
            "hidden_group_size_x" => Argument::WorkgroupSize(0),
            "hidden_group_size_y" => Argument::WorkgroupSize(1),
            "hidden_group_size_z" => Argument::WorkgroupSize(2),
            "hidden_dynamic_lds_size" => Argument::DynamicSharedBytes,
            // Offsets and remainders are zero. So are the pointers to runtime services, and using one faults.
            kind if kind.starts_with("hidden_") => continue,
            kind => return Err(format!("unsupported kind of argument `{kind}`")),
        };
        arguments.push((number(entry, ".offset")?, argument));
    }
    Ok(arguments)
}

impl Descriptor {
    fn read(bytes: &[u8], family: Family) -> Result<Self, String> {
        let (program, properties, preloaded) = (integer(&bytes[52..56]), integer(&bytes[56..58]), &bytes[58..60]);
        let lanes = if properties & (1 << 10) == 0 { 64 } else { 32 };
        if lanes != family.lanes() {
            return Err(format!("compiled for waves of {lanes} lanes, not {}", family.lanes()));
        }
        if integer(preloaded) != 0 {
            return Err("preloaded arguments are not supported".to_owned());
        }
        Ok(Self {
            user_sgprs: (properties & 0x7f) as u32,
            user_sgpr_count: (program >> 1) & 31,
            workgroup_ids: [7, 8, 9].map(|bit: usize| (program >> bit) & 1 != 0),
            lane_axes: ((program >> 11) & 3) + 1,
        })
    }
}

impl Resources {
    fn read(metadata: &Value) -> Result<Self, String> {
        Ok(Self {
            vgprs: number(metadata, ".vgpr_count")?,
            sgprs: number(metadata, ".sgpr_count")?,
            vgpr_spills: number(metadata, ".vgpr_spill_count")?,
            sgpr_spills: number(metadata, ".sgpr_spill_count")?,
            scratch_bytes: number(metadata, ".private_segment_fixed_size")?,
            shared_bytes: number(metadata, ".group_segment_fixed_size")?,
            argument_bytes: number(metadata, ".kernarg_segment_size")?,
            max_workgroup_size: number(metadata, ".max_flat_workgroup_size")?,
        })
    }
}
