//! One line of JSON for each launch. The README describes the fields.

use std::{collections::BTreeMap, fs::OpenOptions, io::Write, path::Path};

use crate::{
    global::Traffic,
    program::Class,
    workgroup::{Counts, Launch},
};

const CLASSES: [(&str, Class); 8] = [
    ("vector_alu", Class::VectorAlu),
    ("scalar", Class::Scalar),
    ("matrix", Class::Matrix),
    ("shared", Class::Shared),
    ("global_load", Class::GlobalLoad),
    ("global_store", Class::GlobalStore),
    ("scratch", Class::Scratch),
    ("wait", Class::Wait),
];

/// `counts` is `None` for a launch that was not run.
pub fn append(path: &Path, launch: &Launch<'_>, counts: Option<&Counts>) -> Result<(), String> {
    // One write in append mode, so that lines from several processes do not mix.
    let file = OpenOptions::new().create(true).append(true).open(path);
    file.and_then(|mut file| file.write_all(format!("{}\n", line(launch, counts)).as_bytes()))
        .map_err(|error| format!("{}: {error}", path.display()))
}

pub fn line(launch: &Launch<'_>, counts: Option<&Counts>) -> String {
    let (kernel, resources) = (launch.kernel, &launch.kernel.resources);
    let mut by_class = [0_u64; CLASSES.len()];
    let mut matrix = BTreeMap::<&str, u64>::new();
    for (index, instruction) in kernel.instructions.iter().enumerate() {
        let count = counts.map_or(0, |counts| counts.executed[index]);
        by_class[instruction.class as usize] += count;
        if instruction.class == Class::Matrix {
            *matrix.entry(instruction.text.split(' ').next().unwrap_or_default()).or_default() += count;
        }
    }
    let idle = vec![Traffic::default(); launch.buffers.len()];
    let buffers: Vec<String> = counts.map_or(&idle, |counts| &counts.buffers).iter().map(buffer).collect();
    let executed_matrix = matrix.iter().filter(|&(_, &count)| count > 0);
    object([
        ("kernel", string(&kernel.name)),
        ("target", string(&kernel.target)),
        ("code_object", kernel.path.as_ref().map_or_else(|| "null".to_owned(), |path| string(&path.to_string_lossy()))),
        ("executed", counts.is_some().to_string()),
        ("grid", array(&launch.grid.map(|size| size.to_string()))),
        ("workgroup", array(&launch.workgroup.map(|size| size.to_string()))),
        ("wave_size", kernel.family.lanes().to_string()),
        ("shared_bytes", launch.shared_bytes().to_string()),
        ("vgprs", resources.vgprs.to_string()),
        ("sgprs", resources.sgprs.to_string()),
        ("vgpr_spills", resources.vgpr_spills.to_string()),
        ("sgpr_spills", resources.sgpr_spills.to_string()),
        ("scratch_bytes", resources.scratch_bytes.to_string()),
        ("instructions", object(CLASSES.map(|(name, class)| (name, by_class[class as usize].to_string())))),
        ("matrix_in_code", array(&matrix.keys().copied().map(string).collect::<Vec<_>>())),
        ("matrix_executed", object(executed_matrix.map(|(&name, count)| (name, count.to_string())))),
        ("buffers", array(&buffers)),
    ])
}

fn buffer(traffic: &Traffic) -> String {
    let widths = [("b8", 1_usize), ("b16", 2), ("b32", 4), ("b64", 8), ("b96", 12), ("b128", 16)];
    object([
        ("loaded", object(widths.map(|(name, bytes)| (name, traffic.loaded[bytes].to_string())))),
        ("scalar_loaded", traffic.scalar_loaded.to_string()),
        ("stored", traffic.stored.to_string()),
        ("extent", traffic.extent.to_string()),
    ])
}

fn object<'a>(fields: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let fields: Vec<String> = fields.into_iter().map(|(name, value)| format!("{}:{value}", string(name))).collect();
    format!("{{{}}}", fields.join(","))
}

fn array(items: &[String]) -> String {
    format!("[{}]", items.join(","))
}

fn string(text: &str) -> String {
    let mut quoted = String::from('"');
    for c in text.chars() {
        if matches!(c, '"' | '\\' | '\0'..='\x1f') {
            quoted.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            quoted.push(c);
        }
    }
    quoted.push('"');
    quoted
}
