//! Tests that run hand-written assembly, and so need no LLVM.

mod arithmetic;
mod faults;
mod launches;
mod matrix;

use std::{ptr, sync::Arc};

use crate::{
    code_object::{Argument, Descriptor, Kernel, Resources},
    memory, program,
    settings::Family,
    workgroup::{Counts, Launch},
};

/// A kernel that runs `text` with its one buffer in `s[0:1]`, its position in the workgroup in `v0` and four times that
/// in `v1`. Every instruction counts as one word, so a branch's operand is a number of lines.
fn kernel(family: Family, text: &str) -> Result<Kernel, String> {
    let text = format!("s_load_dwordx2 s[0:1], s[0:1], 0x0\nv_lshlrev_b32_e32 v1, 2, v0\n{text}\ns_endpgm");
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    let listing: Vec<(u64, &str)> = (0_u64..).step_by(4).zip(lines).collect();
    Ok(Kernel {
        name: "test".to_owned(),
        target: "test".to_owned(),
        family,
        path: None,
        instructions: program::decode(&listing, family)?,
        image: Arc::default(),
        arguments: vec![(0, Argument::Buffer)],
        descriptor: Descriptor {
            user_sgprs: 1 << 3,
            user_sgpr_count: 2,
            workgroup_ids: [true, false, false],
            lane_axes: 1,
        },
        resources: Resources {
            vgprs: 32,
            scratch_bytes: 16,
            argument_bytes: 8,
            max_workgroup_size: 256,
            ..Resources::default()
        },
    })
}

/// Device memory.
struct Buffer {
    address: usize,
    words: usize,
}

impl Buffer {
    fn fresh(words: usize) -> Self {
        Self { address: memory::allocate(4 * words, Some(0)).unwrap(), words }
    }

    fn new(words: &[u32]) -> Self {
        let buffer = Self::fresh(words.len());
        // SAFETY: the allocation is new, aligned to a page and large enough.
        unsafe { ptr::copy_nonoverlapping(words.as_ptr(), buffer.address as *mut u32, words.len()) };
        buffer
    }

    fn read(&self) -> Vec<u32> {
        // SAFETY: the allocation is live and holds this many words.
        unsafe { std::slice::from_raw_parts(self.address as *const u32, self.words) }.to_vec()
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        memory::free(self.address);
    }
}

fn launch<'a>(kernel: &'a Kernel, workgroups: u32, lanes: u32, buffer: &Buffer) -> Launch<'a> {
    let buffers = vec![buffer.address];
    Launch { kernel, grid: [workgroups, 1, 1], workgroup: [lanes, 1, 1], dynamic_shared_bytes: 256, buffers }
}

fn run(family: Family, text: &str, workgroups: u32, lanes: u32, buffer: &Buffer) -> Result<Counts, String> {
    launch(&kernel(family, text)?, workgroups, lanes, buffer).run()
}

/// Runs `text` in one wave. `before` holds the registers from `v2` on, as `[register][lane]`; so does the result.
fn try_registers(family: Family, text: &str, before: &[Vec<u32>]) -> Result<Vec<Vec<u32>>, String> {
    let lanes = family.lanes();
    let (mut loads, mut stores) = (String::new(), String::new());
    for index in 0..before.len() {
        let (register, offset) = (index + 2, 4 * lanes * index);
        loads.push_str(&format!("global_load_dword v{register}, v1, s[0:1] offset:{offset}\n"));
        stores.push_str(&format!("global_store_dword v1, v{register}, s[0:1] offset:{offset}\n"));
    }
    let buffer = Buffer::new(&before.concat());
    run(family, &format!("{loads}{text}\n{stores}"), 1, lanes as u32, &buffer)?;
    Ok(buffer.read().chunks(lanes).map(<[u32]>::to_vec).collect())
}

fn registers(family: Family, text: &str, before: &[Vec<u32>]) -> Vec<Vec<u32>> {
    try_registers(family, text, before).unwrap()
}

/// The same for registers that hold one value in every lane.
fn uniform<const N: usize>(family: Family, text: &str, before: [u32; N]) -> [u32; N] {
    let after = registers(family, text, &before.map(|value| vec![value; family.lanes()]));
    assert!(after.iter().all(|row| row.iter().all(|&value| value == row[0])), "the lanes differ: {after:x?}");
    std::array::from_fn(|register| after[register][0])
}
