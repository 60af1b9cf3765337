//! The HIP entry points that CubeCL calls.
//!
//! Each trusts its caller as HIP does. Where a pointer must be valid it is declared as a reference, and where a call
//! takes ownership of a handle as a `Box`; both have a pointer's ABI.

use std::{
    cell::Cell,
    ffi::{CStr, c_char, c_int, c_void},
    mem::MaybeUninit,
    ptr, slice,
    sync::{Arc, Mutex},
    time::Instant,
};

use crate::{
    code_object::{self, Kernel},
    memory::{self, Span},
    pinned::{self, Refusal},
    report,
    settings::{Device, MAX_GRID, MAX_SHARED_BYTES, MAX_WORKGROUP_SIZE, SETTINGS},
    stream::{self, Graph, Stream},
    workgroup::Launch,
};

/// The values of `hipError_t` that are used here.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    Success = 0,
    InvalidValue = 1,
    OutOfMemory = 2,
    InvalidDevice = 101,
    InvalidImage = 200,
    IllegalState = 401,
    LaunchFailure = 719,
    NotSupported = 801,
}

/// Where a call writes a result.
type Out<'a, T> = &'a mut MaybeUninit<T>;

fn give<T>(out: Out<'_, T>, value: T) -> Status {
    out.write(value);
    Status::Success
}

fn destroy<T>(handle: T) -> Status {
    drop(handle);
    Status::Success
}

/// What every call that runs or awaits work returns.
fn health() -> Status {
    if stream::faulted() { Status::LaunchFailure } else { Status::Success }
}

// Devices.

thread_local! {
    static DEVICE: Cell<c_int> = const { Cell::new(0) };
}

fn exists(device: c_int) -> bool {
    (0..SETTINGS.devices.len() as c_int).contains(&device)
}

fn current() -> &'static Device {
    &SETTINGS.devices[DEVICE.get() as usize]
}

#[unsafe(no_mangle)]
pub extern "C" fn hipRuntimeGetVersion(version: Out<'_, c_int>) -> Status {
    give(version, SETTINGS.version)
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGetDeviceCount(count: Out<'_, c_int>) -> Status {
    give(count, SETTINGS.devices.len() as c_int)
}

#[unsafe(no_mangle)]
pub extern "C" fn hipSetDevice(device: c_int) -> Status {
    if !exists(device) {
        return Status::InvalidDevice;
    }
    DEVICE.set(device);
    Status::Success
}

#[unsafe(no_mangle)]
pub extern "C" fn hipSetDeviceFlags(_flags: u32) -> Status {
    Status::Success
}

#[unsafe(no_mangle)]
pub extern "C" fn hipDeviceGetPCIBusId(_text: *mut c_char, _length: c_int, _device: c_int) -> Status {
    Status::NotSupported
}

/// Fills the fields of `hipDeviceProp_tR0600` that CubeCL reads, by their byte offsets.
#[unsafe(no_mangle)]
pub extern "C" fn hipGetDevicePropertiesR0600(out: Out<'_, [u8; 1472]>, device: c_int) -> Status {
    if !exists(device) {
        return Status::InvalidDevice;
    }
    let Device { target, memory, .. } = &SETTINGS.devices[device as usize];
    let properties = out.write([0; 1472]);
    let mut set = |offset: usize, bytes: &[u8]| {
        // The longest fields are strings of 256 bytes, terminator included.
        let length = bytes.len().min(255);
        properties[offset..offset + length].copy_from_slice(&bytes[..length]);
    };
    // The name says what this is, so that no printed speed can pass for a real card's.
    set(0, format!("{} (interpreted)", target.name).as_bytes()); // name
    set(288, &memory.to_ne_bytes()); // totalGlobalMem
    set(296, &MAX_SHARED_BYTES.to_ne_bytes()); // sharedMemPerBlock
    set(308, &(target.lanes as u32).to_ne_bytes()); // warpSize
    set(320, &MAX_WORKGROUP_SIZE.to_ne_bytes()); // maxThreadsPerBlock
    for axis in 0..3 {
        set(324 + 4 * axis, &MAX_WORKGROUP_SIZE.to_ne_bytes()); // maxThreadsDim
        set(336 + 4 * axis, &MAX_GRID[axis].to_ne_bytes()); // maxGridSize
    }
    // textureAlignment. CubeCL rounds allocations up to it, so its least value hides the fewest overruns.
    set(368, &32_usize.to_ne_bytes());
    set(388, &target.multiprocessors.to_ne_bytes()); // multiProcessorCount
    set(396, &u32::from(target.integrated).to_ne_bytes()); // integrated
    set(1160, target.name.as_bytes()); // gcnArchName
    Status::Success
}

// Memory. Addresses travel as integers, so that a graph can keep them.

#[unsafe(no_mangle)]
pub extern "C" fn hipMemGetInfo(free: Out<'_, usize>, total: Out<'_, usize>) -> Status {
    free.write(memory::available(DEVICE.get()));
    give(total, current().memory)
}

#[unsafe(no_mangle)]
pub extern "C" fn hipMalloc(out: Out<'_, usize>, bytes: usize) -> Status {
    memory::allocate(bytes, Some(DEVICE.get())).map_or(Status::OutOfMemory, |address| give(out, address))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipHostMalloc(out: Out<'_, usize>, bytes: usize, _flags: u32) -> Status {
    memory::allocate(bytes, None).map_or(Status::OutOfMemory, |address| give(out, address))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipFree(address: usize) -> Status {
    if address == 0 || memory::free(address) { Status::Success } else { Status::InvalidValue }
}

#[unsafe(no_mangle)]
pub extern "C" fn hipFreeHost(address: usize) -> Status {
    hipFree(address)
}

/// # Safety
///
/// The range must stay valid until it is unregistered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipHostRegister(start: usize, bytes: usize, _flags: u32) -> Status {
    match pinned::register(start, bytes) {
        Ok(()) => Status::Success,
        Err(Refusal::Overlap) => Status::InvalidValue,
        Err(Refusal::OverLimit) => Status::OutOfMemory,
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn hipHostGetDevicePointer(out: Out<'_, u64>, host: usize, _flags: u32) -> Status {
    pinned::device_address(host).map_or(Status::InvalidValue, |address| give(out, address))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipHostUnregister(start: usize) -> Status {
    if pinned::unregister(start) { Status::Success } else { Status::InvalidValue }
}

// The values of `hipMemcpyKind`.
const HOST_TO_DEVICE: u32 = 1;
const DEVICE_TO_HOST: u32 = 2;
const DEVICE_TO_DEVICE: u32 = 3;

/// # Safety
///
/// The host side of the copy must be valid now or, on a capturing stream, whenever the graph is replayed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipMemcpy2DAsync(
    to: usize,
    to_pitch: usize,
    from: usize,
    from_pitch: usize,
    width: usize,
    height: usize,
    kind: u32,
    stream: Option<&Stream>,
) -> Status {
    if !matches!(kind, HOST_TO_DEVICE | DEVICE_TO_HOST | DEVICE_TO_DEVICE) {
        return Status::NotSupported;
    }
    if width == 0 || height == 0 {
        return health();
    }
    let hold = move |address: usize, pitch: usize| {
        let bytes = (height - 1) * pitch + width;
        let span = Span::at(address).filter(|span| span.bytes() >= bytes);
        span.ok_or_else(|| format!("a copy of {bytes} bytes at {address:#x} is outside any allocation"))
    };
    let copy = move || -> Result<(), String> {
        let _to = if kind == DEVICE_TO_HOST { None } else { Some(hold(to, to_pitch)?) };
        let _from = if kind == HOST_TO_DEVICE { None } else { Some(hold(from, from_pitch)?) };
        for row in 0..height {
            // SAFETY: the device sides are checked and held above; the caller vouches for the host side.
            unsafe { ptr::copy((from + row * from_pitch) as *const u8, (to + row * to_pitch) as *mut u8, width) };
        }
        Ok(())
    };
    stream::submit(stream, Arc::new(copy));
    health()
}

/// # Safety
///
/// As for [`hipMemcpy2DAsync`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipMemcpyHtoDAsync(to: usize, from: usize, bytes: usize, stream: Option<&Stream>) -> Status {
    // SAFETY: the caller's promise is the same.
    unsafe { hipMemcpy2DAsync(to, 0, from, 0, bytes, 1, HOST_TO_DEVICE, stream) }
}

/// # Safety
///
/// As for [`hipMemcpy2DAsync`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipMemcpyDtoHAsync(to: usize, from: usize, bytes: usize, stream: Option<&Stream>) -> Status {
    // SAFETY: the caller's promise is the same.
    unsafe { hipMemcpy2DAsync(to, 0, from, 0, bytes, 1, DEVICE_TO_HOST, stream) }
}

#[unsafe(no_mangle)]
pub extern "C" fn hipMemcpyDtoDAsync(to: usize, from: usize, bytes: usize, stream: Option<&Stream>) -> Status {
    // SAFETY: this copy has no host side.
    unsafe { hipMemcpy2DAsync(to, 0, from, 0, bytes, 1, DEVICE_TO_DEVICE, stream) }
}

// Streams and events. Work is done when its call returns, so there is nothing to wait for.

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamCreateWithFlags(out: Out<'_, Box<Stream>>, _flags: u32) -> Status {
    give(out, Box::default())
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamDestroy(stream: Option<Box<Stream>>) -> Status {
    destroy(stream)
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamSynchronize(_stream: Option<&Stream>) -> Status {
    health()
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamWaitEvent(_stream: Option<&Stream>, _event: &Event, _flags: u32) -> Status {
    Status::Success
}

pub struct Event(Mutex<Instant>);

#[unsafe(no_mangle)]
pub extern "C" fn hipEventCreateWithFlags(out: Out<'_, Box<Event>>, _flags: u32) -> Status {
    give(out, Box::new(Event(Mutex::new(Instant::now()))))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEventDestroy(event: Option<Box<Event>>) -> Status {
    destroy(event)
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEventRecord(event: &Event, _stream: Option<&Stream>) -> Status {
    *event.0.lock().unwrap() = Instant::now();
    Status::Success
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEventSynchronize(_event: &Event) -> Status {
    health()
}

#[unsafe(no_mangle)]
pub extern "C" fn hipEventElapsedTime(milliseconds: Out<'_, f32>, start: &Event, end: &Event) -> Status {
    let [start, end] = [start, end].map(|event| *event.0.lock().unwrap());
    give(milliseconds, end.saturating_duration_since(start).as_secs_f32() * 1e3)
}

// Graphs. An executable graph is a copy of the captured one.

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamBeginCapture(stream: Option<&Stream>, _mode: u32) -> Status {
    let Some(stream) = stream else { return Status::InvalidValue };
    stream.begin_capture();
    Status::Success
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamEndCapture(stream: Option<&Stream>, out: Out<'_, Box<Graph>>) -> Status {
    stream.and_then(Stream::end_capture).map_or(Status::IllegalState, |graph| give(out, Box::new(graph)))
}

/// CubeCL lists the nodes only to look for allocations, which a graph here never holds.
#[unsafe(no_mangle)]
pub extern "C" fn hipGraphGetNodes(_graph: &Graph, _nodes: *mut c_void, count: Out<'_, usize>) -> Status {
    give(count, 0)
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGraphInstantiate(
    out: Out<'_, Box<Graph>>,
    graph: &Graph,
    _error_node: *mut c_void,
    _log: *mut c_char,
    _log_bytes: usize,
) -> Status {
    give(out, Box::new(graph.clone()))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGraphUpload(_graph: &Graph, _stream: Option<&Stream>) -> Status {
    Status::Success
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGraphLaunch(graph: &Graph, _stream: Option<&Stream>) -> Status {
    graph.replay();
    health()
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGraphDestroy(graph: Option<Box<Graph>>) -> Status {
    destroy(graph)
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGraphExecDestroy(graph: Option<Box<Graph>>) -> Status {
    destroy(graph)
}

// Kernels. CubeCL never unloads one, so they live as long as the process.

pub struct Module(Vec<u8>);

/// # Safety
///
/// `image` must point to a whole ELF file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipModuleLoadData(out: Out<'_, Box<Module>>, image: *const u8) -> Status {
    // SAFETY: an ELF file starts with a header of this size.
    let header = unsafe { image.cast::<[u8; 64]>().read() };
    let Some(bytes) = code_object::file_size(&header) else {
        stream::fault("a module is not a 64-bit ELF file");
        return Status::InvalidImage;
    };
    // SAFETY: the file is as long as its header says.
    let file = unsafe { slice::from_raw_parts(image, bytes) };
    give(out, Box::new(Module(file.to_vec())))
}

/// # Safety
///
/// `name` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipModuleGetFunction(
    out: Out<'_, &'static Kernel>,
    module: &Module,
    name: *const c_char,
) -> Status {
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    match Kernel::load(&module.0, &name, &current().target) {
        Ok(kernel) => {
            let kernel: &'static Kernel = Box::leak(Box::new(kernel));
            give(out, kernel)
        }
        Err(message) => {
            // A fault and not only an error, because autotuning drops a kernel that fails to load without a word.
            stream::fault(&format!("kernel {name}: {message}"));
            Status::InvalidImage
        }
    }
}

/// # Safety
///
/// `arguments` must hold one pointer to a device address for each of the kernel's buffers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipModuleLaunchKernel(
    kernel: &'static Kernel,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    workgroup_x: u32,
    workgroup_y: u32,
    workgroup_z: u32,
    shared_bytes: u32,
    stream: Option<&Stream>,
    arguments: *const *const usize,
    _extra: *mut c_void,
) -> Status {
    let mut buffers = Vec::new();
    for index in 0..kernel.buffers() {
        // SAFETY: the caller's promise.
        buffers.push(unsafe { arguments.add(index).read().read() });
    }
    let launch = Launch {
        kernel,
        grid: [grid_x, grid_y, grid_z],
        workgroup: [workgroup_x, workgroup_y, workgroup_z],
        dynamic_shared_bytes: shared_bytes,
        buffers,
    };
    stream::submit(stream, Arc::new(move || execute(&launch)));
    health()
}

fn execute(launch: &Launch<'_>) -> Result<(), String> {
    let counts = if SETTINGS.compile_only { launch.validate().map(|()| None) } else { launch.run().map(Some) };
    let counts = counts.map_err(|message| format!("kernel {}: {message}", launch.kernel.name))?;
    match &SETTINGS.report {
        Some(path) => report::append(path, launch, counts.as_ref()),
        None => Ok(()),
    }
}
