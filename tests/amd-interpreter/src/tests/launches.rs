//! Whole launches: memory, parallel workgroups, reports, graphs and the error codes that a program sees.

use std::ptr;

use super::{Buffer, kernel, launch, run};
use crate::{
    code_object::Kernel,
    hip::{self, Status},
    memory, report,
    settings::{Family::Rdna3, SETTINGS},
    stream::Stream,
};

const INCREMENT: &str = "v_mov_b32_e32 v2, 0
                         v_mov_b32_e32 v3, 1
                         global_atomic_add_u32 v2, v3, s[0:1]";

#[test]
fn new_memory_is_nan_and_private() {
    // More than one mapping of the fill pattern.
    let words = 5 << 20;
    run(Rdna3, INCREMENT, 1, 32, &Buffer::fresh(words)).unwrap();
    assert!(Buffer::fresh(words).read().iter().all(|&word| word == u32::MAX));
}

#[test]
fn a_device_runs_out_of_memory() {
    let (device, bytes) = (Some(1), SETTINGS.devices[1].memory);
    let all = memory::allocate(bytes, device).unwrap();
    assert_eq!(memory::allocate(1, device), None);
    assert!(memory::free(all));
    assert_eq!(memory::available(1), bytes);
}

#[test]
fn atomics_of_parallel_workgroups_all_land() {
    let buffer = Buffer::new(&[0]);
    run(Rdna3, INCREMENT, 1000, 70, &buffer).unwrap();
    assert_eq!(buffer.read(), [70_000]);
}

#[test]
fn a_report_counts_instructions_by_wave_and_bytes_by_lane() {
    let text = "v_lshlrev_b32_e32 v2, 4, v0
                global_load_b128 v[4:7], v2, s[0:1]
                s_waitcnt vmcnt(0)
                global_store_b16 v1, v4, s[0:1]";
    let (kernel, buffer) = (kernel(Rdna3, text).unwrap(), Buffer::fresh(1024));
    let launch = launch(&kernel, 1, 40, &buffer);
    let line = report::line(&launch, Some(&launch.run().unwrap()));
    for part in [
        r#""executed":true,"grid":[1,1,1],"workgroup":[40,1,1],"wave_size":32,"shared_bytes":256,"#,
        r#"{"vector_alu":4,"scalar":4,"matrix":0,"shared":0,"global_load":2,"global_store":2,"scratch":0,"wait":2}"#,
        r#"{"b8":0,"b16":0,"b32":0,"b64":0,"b96":0,"b128":640},"scalar_loaded":0,"stored":80,"extent":640}]}"#,
    ] {
        assert!(line.contains(part), "{line}");
    }
}

/// The only test that goes through streams, because a fault there lasts for the rest of the process.
#[test]
fn a_graph_runs_on_replay_and_a_fault_reaches_every_later_synchronisation() {
    let (stream, buffer) = (Stream::default(), Buffer::new(&[0]));
    let submit = |text: &str| {
        let kernel: &'static Kernel = Box::leak(Box::new(kernel(Rdna3, text).unwrap()));
        let arguments = [&raw const buffer.address];
        // SAFETY: the kernel has one buffer.
        unsafe {
            hip::hipModuleLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 0, Some(&stream), arguments.as_ptr(), ptr::null_mut())
        }
    };

    assert_eq!(hip::hipStreamBeginCapture(Some(&stream), 0), Status::Success);
    assert_eq!(submit(INCREMENT), Status::Success);
    let graph = stream.end_capture().unwrap();
    assert_eq!(buffer.read(), [0]);
    for total in [32, 64] {
        assert_eq!(hip::hipGraphLaunch(&graph, Some(&stream)), Status::Success);
        assert_eq!(buffer.read(), [total]);
    }

    assert_eq!(hip::hipStreamSynchronize(Some(&stream)), Status::Success);
    assert_eq!(submit("global_store_b32 v1, v0, s[0:1]"), Status::LaunchFailure);
    assert_eq!(hip::hipStreamSynchronize(Some(&stream)), Status::LaunchFailure);
    assert_eq!(hip::hipStreamSynchronize(None), Status::LaunchFailure);
}
